"""Boxes whose Python isn't the gateway's: the oldest that is supported, and the newest."""

import importlib.util
import sys

import pytest

from sandbox.boxes import bundle
from tests.harness import run_gateway
from tests.rigs import pythons

PYTHON = f"""#!{sys.executable}
import importlib.util, sys, _frozen_importlib_external as external
external.MAGIC_NUMBER = importlib.util.MAGIC_NUMBER = b"other"
exec(sys.argv[sys.argv.index("-c") + 1])
"""


def test_bytecode_is_for_the_python_that_boxes_run(tmp_path, monkeypatch):
    python = tmp_path / "python3"
    python.write_text(PYTHON)
    python.chmod(0o755)
    monkeypatch.setattr(bundle, "SYSTEM_PATH", str(tmp_path))
    assert bundle.compile_for_boxes({"a": "x = 1"})[0] == b"other"
    python.write_text("#!/bin/sh\nexit 1")  # as one that is too old would
    assert bundle.compile_for_boxes({"a": "x = 1"})[0] == importlib.util.MAGIC_NUMBER


@pytest.fixture(scope="module", params=[pythons.OLDEST_IN_BOX, pythons.NEWEST])
def gateway(request, tmp_path_factory):
    env = {"PATH": f"{pythons.install(request.param)}/bin:/usr/bin:/bin"}
    config = {"box": {"provider": "none"}, "resources": {"bash": {}, "file": {}, "code": {}}}
    with run_gateway(tmp_path_factory.mktemp("python"), config, env=env) as served:
        served.python = request.param
        yield served


def test_a_shell_works(gateway, client):
    assert client.sh("/proc/$PPID/exe -V").startswith(f"Python {gateway.python}.")
    assert client.sh("V=kept; cat", stdin="a") == "a"
    assert client.bash("sleep 99", timeout=0.2)["timed_out"]
    assert client.bash("exit 3")["exit_code"] == 3
    assert client.sh("echo $V") == "kept\n"


@pytest.mark.parametrize("pty", [False, True])
def test_jobs_work(client, pty):
    job = client.call("bash:start", command="read a; echo got $a; sleep 99", pty=pty)["job"]
    client.call("bash:input", job=job, data="it\n")
    assert client.call("bash:read", job=job, pattern="got it", screen=pty)["matched"]
    assert client.error("bash:read", job=job, pattern="(").code == -32602
    assert client.call("bash:stop", job=job)["exit_code"] > 128
    assert not client.call("bash:jobs")["jobs"][0]["running"]


def test_files_work(client):
    client.call("file:write", path=".gitignore", content="*.log\n")
    client.call("file:upload", path="a.log", data="b25lCg==", size=8)
    client.call("file:upload", path="a.log", data="dHdvCg==", size=8, offset=4)
    assert (
        client.call("file:edit", path="a.log", old="two", new="café", replace_all=True)["line"] == 2
    )
    assert client.call("file:read", path="a.log", limit=1)["next"] == {"offset": 2, "column": 1}
    assert client.call("file:list", glob="*.{log,py}")["entries"][0]["ignored"]
    assert client.call("file:search", pattern="ca(f|g)é")["matches"][0]["line"] == 2
    assert client.call("file:download", path="a.log")["size"] == 10


def test_code_works(gateway, client):
    client.call("code:run", code="import sys")
    printed = client.call("code:run", code="print(sys.version)")["stdout"]
    assert printed.startswith(f"{gateway.python}.")
    assert client.call("code:run", code="1 / 0")["error"]["name"] == "ZeroDivisionError"


def test_magics_and_display_objects_work(client):
    code = "%%time\nfrom IPython.display import *\nx = !echo a\n%time display(SVG, HTML(x.s))"
    result = client.call("code:run", code=code)
    assert (result["error"], result["stdout"].split("\n")[1]) == (None, "a")


def test_a_checkpoint_is_restored(client):
    client.sh("mkdir a; echo kept > a/file; ln a/file link; ln -s a symlink")
    saved = client.call("session:checkpoint")["checkpoint"]
    client.call("session:restore", checkpoint=saved)
    assert client.sh("cat symlink/file; stat -c %h link") == "kept\n2\n"
