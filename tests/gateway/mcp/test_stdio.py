"""Where `towline mcp` gets its session."""

import json
import shutil

import anyio
import psutil
import pytest

from gateway.cli.config_option import PACKAGED_CONFIG, unasked_config
from schemas.errors import ConfigError
from tests.gateway.mcp.hosts import over_stdio, text_of
from tests.harness import alive, run_gateway, towline_command, wait_for

BASH = {"resources": {"bash": {}}}


@pytest.mark.slow
async def test_after_a_restart_the_model_gets_a_new_session_and_is_told(tmp_path):
    with run_gateway(tmp_path / "first", BASH) as first:
        async with over_stdio(tmp_path, "--url", first.url) as host:
            assert len((await host.call_tool("bash_run", {"command": "touch a"})).content) == 1
            first.process.terminate()
            await anyio.to_thread.run_sync(first.process.wait)
            assert "The session has ended" in await text_of(host, "bash_jobs")

            # The last `--port` counts.
            same_port = ["sh", "-c", f'exec "$@" --port {first.port}', "-", *towline_command()]
            with run_gateway(tmp_path / "second", BASH, command=same_port):
                result, notice = (await host.call_tool("bash_run", {"command": "ls a"})).content
                assert "No such file" in result.text and "new session" in notice.text
                assert len((await host.call_tool("bash_jobs", {})).content) == 1


@pytest.mark.slow
async def test_the_box_that_replaces_a_lost_one_has_the_same_options(gateway, tmp_path):
    async with over_stdio(tmp_path, "--url", gateway.url, "--env", "TIDE=high") as host:
        await text_of(host, "bash_run", command="sleep 877 &")
        [sleep] = wait_for(lambda: [p for p in gateway.boxed("sleep") if "877" in p.cmdline()])
        next(p for p in sleep.parents() if "towline-supervisor" in p.cmdline()).kill()
        assert "The next call begins" in await text_of(host, "bash_run", command="sleep 9")
        assert "is high" in await text_of(host, "bash_run", command="echo is $TIDE")


async def test_without_a_url_it_runs_a_gateway_that_ends_with_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BASH))
    others = set(psutil.Process().children(recursive=True))
    async with over_stdio(tmp_path) as host:
        assert {tool.name.split("_")[0] for tool in (await host.list_tools()).tools} == {"bash"}
        assert "\n/workspace\n" in await text_of(host, "bash_run", command="sleep 999 & pwd")
        started = set(psutil.Process().children(recursive=True)) - others
    wait_for(lambda: not alive(started))


@pytest.fixture
def found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "config.json"


def test_a_found_configuration_may_take_away(found):
    shutil.copy(PACKAGED_CONFIG, found)
    assert unasked_config().path == found
    box = {"network": {"mode": "none"}, "limits": {"memory_mb": 512}}
    found.write_text(json.dumps({"box": box, "resources": {"vm": {"enabled": False}}}))
    assert unasked_config().config.box.network.mode == "none"


@pytest.mark.parametrize("text", ['{"name": "app", "plugins": ["a"]}', "not JSON"])
def test_another_programs_configuration_is_ignored(found, text):
    found.write_text(text)
    assert unasked_config().path == PACKAGED_CONFIG


@pytest.mark.parametrize(
    ("config", "where"),
    [
        ({"plugins": ["a"]}, "plugins"),
        ({"resources": {"bash": {"mcp": {"command": ["a"]}}}}, "resources.bash.mcp"),
        ({"resources": {"a": {"backend_class": "a.A"}}}, "resources.a"),
        ({"box": {"provider": "none"}}, "box.provider"),
        ({"box": {"mounts": [{"source": "/"}]}}, "box.mounts"),
        ({"box": {"network": {"allow": ["host.internal"]}}}, "box.network.allow"),
        ({"apis": {"websearch": {"url": "https://a.example"}}}, "apis.websearch.url"),
        ({"server": {"audit_log": "a"}}, "server.audit_log"),
    ],
)
def test_a_found_configuration_that_adds_anything_must_be_named(found, config, where):
    found.write_text(json.dumps(BASH | config))
    with pytest.raises(ConfigError, match=f"{where}: .*--config {found}"):
        unasked_config()
