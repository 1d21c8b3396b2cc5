import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.config import load_config
from schemas.errors import ConfigError
from tests.harness import ROOT, towline


def load(directory, content, **environ):
    path = directory / "config.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return load_config(path, environ)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    text = '\r\n{\r\n\t"box": {"env": {"NAME": "café"}}\r\n}\r\n\r\n'
    assert load(tmp_path, text.encode(encoding)).config.box.env == {"NAME": "café"}


def test_variables_and_comments(tmp_path):
    env = {"A": "${X}/${Y:-y}/${EMPTY:-e}/$${Z}/$Z", "_JAVA_OPTIONS": "-Xmx1g", "_note": "${NOPE}"}
    document = {"$schema": "x", "server": {"port": "${PORT:-99}", "_": 1}, "box": {"env": env}}
    config = load(tmp_path, document, X='a"${Y}', EMPTY="").config
    assert config.server.port == 99
    assert config.box.env == {"A": 'a"${Y}/y/e/${Z}/$Z', "_JAVA_OPTIONS": "-Xmx1g"}


@given(st.text())
def test_a_variable_is_only_ever_text(tmp_path_factory, value):
    file = load(tmp_path_factory.getbasetemp(), {"apis": {"x": {"a": "${V}"}}}, V=value)
    assert file.config.apis == {"x": {"a": value}}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "line 1, column 1"),
        (b'{\n"server": {},\n}', "trailing commas"),
        (b'{"box": {}, "box": {}}', '"box" appears twice'),
        ('{"_": "café"}'.encode("cp1252"), "UTF-8"),
        (b'{"apis": {"a": {"b": NaN}}}', "NaN is not"),
        (b"[" * 100_000, "nested"),
        ([], "Expected `object`"),
        ({"sever": {}}, "unknown field `sever`"),
        ({"server": {"port": 70000}}, "$.server.port"),
        ({"server": {"token": "${NOPE}"}}, "NOPE"),
        ({"box": {"env": {"A": "${1}"}}}, "$.box.env.A"),
        ({"resources": {"bash": {"enabled": "perhaps"}}}, "$.resources.bash.enabled"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, content, complaint):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, content)
    assert str(tmp_path / "config.json") in str(caught.value) and complaint in str(caught.value)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"resources": {"bsah": {}}}, "$.resources.bsah.backend_class"),
        (
            {"resources": {"bash": {"config": {"default_timeout": 0}}}},
            "bash.config.default_timeout",
        ),
        ({"apis": {"wether": {}}}, "$.apis.wether"),
        ({"plugins": ["absent"]}, "$.plugins[0]"),
        ({"box": {"provider": "jail"}}, "$.box.provider"),
        ({"box": {"mounts": [{"source": "absent"}]}}, "$.box.mounts[0].source"),
        ({"server": {"tls": {"certificate": "a", "key": "b"}}}, "$.server.tls"),
    ],
)
def test_a_mistake_stops_the_start(tmp_path, config, complaint):
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = towline(tmp_path, "serve", "--port=0")
    assert done.returncode == 2 and complaint in done.stderr


def test_init_writes_the_default_once(tmp_path):
    assert towline(tmp_path, "init").returncode == 0
    assert (tmp_path / "config.json").read_bytes() == (ROOT / "config.json").read_bytes()
    assert "exists" in towline(tmp_path, "init").stderr


def test_doctor_reports_and_names_the_cure(tmp_path):
    (tmp_path / "config.json").write_text('{"resources": {"bash": {}}}')
    healthy = towline(tmp_path, "doctor")
    assert healthy.returncode == 0 and "bubblewrap, with bash" in healthy.stdout
    (tmp_path / "config.json").write_text('{"box": {"provider": "bubblewrap"}}')
    ill = towline(tmp_path, "doctor", env={"PATH": "/nowhere"})
    assert ill.returncode == 1 and "package bubblewrap" in ill.stdout
