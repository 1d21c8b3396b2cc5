"""MCP servers as backends: real processes, on the host and in boxes, and a real HTTP server."""

import json
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from sandbox.config import load_config
from sandbox.server.core.loader import load_registry
from schemas.errors import ConfigError
from tests.harness import TOKEN, alive, run_gateway, towline_command, wait_for
from tests.rigs.daemon import free_port
from tests.sandbox.mcp import notes_server
from tests.sandbox.mcp.servers import notes, tools_of, wait_for_tools

KEY = "key-for-the-notes"
MODERN_SERVER = """
from mcp.server import MCPServer
server = MCPServer("sums")
@server.tool()
def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b
server.run()
"""


@pytest.fixture(scope="module")
def config():
    return {
        "server": {"tokens": {"reader": {"token": "reader-token", "tools": ["own:notes_*"]}}},
        "resources": {
            "bash": {},
            "own": notes(env={"NOTES_KEY": KEY}),
            "boxed": notes(scope="box"),
            "common": notes(scope="shared", timeout=2),
            "late": notes(env={"NEEDS": "go"}),
            "sums": {"mcp": {"command": [sys.executable, "-c", MODERN_SERVER], "scope": "shared"}},
        },
    }


@pytest.fixture(scope="module", autouse=True)
def listed(gateway):
    last = [f"{name}:trigger_tool_change" for name in ("own", "boxed", "common")]
    wait_for_tools(gateway, *last, "sums:add")


def about(client, server):
    return client.call(f"{server}:about")["structured"]


def test_a_server_that_is_down_at_the_start_is_tried_again(client, gateway):
    """It comes first, as the delay between tries grows."""
    assert "late:add" not in tools_of(client) and "something is missing" in gateway.log
    (gateway.directory / "go").touch()
    wait_for_tools(gateway, "late:add")


def test_tools_appear_under_names_that_models_accept(client, gateway):
    tools = tools_of(client)
    assert tools["own:add"]["input_schema"]["required"] == ["note"]
    assert tools["own:notes_list"]["traits"]["read_only"]
    assert not tools["own:add"]["traits"]["read_only"]
    [long] = [name for name in tools if name.startswith("own:tool_2long")]
    assert len(long) == 64 and client.call(long) == {"text": "long"}
    assert "own:broken_schema" not in tools and "own:broken_schema is invalid" in gateway.log


def test_tools_whose_names_would_become_one_are_both_served(client):
    names = [name for name in tools_of(client) if name.startswith("own:a_b_c")]
    assert sorted(client.call(name)["text"] for name in names) == ["first", "second"]


def test_results_errors_and_progress(client):
    assert client.call("own:add", note="a") == {"text": "a", "structured": {"count": 1}}
    assert client.call("sums:add", a=1, b=2) == {"text": "3", "structured": {"result": 3}}
    mixed = client.call("own:multiple_content_types")
    assert mixed["images"][0]["mime"] == "image/png"
    assert mixed["attachments"] == [{"mime": "text/plain", "uri": "test://a", "text": "a"}]
    assert client.error("own:error_handling").message == "It went wrong."
    assert client.error("own:add", note=1).code == -32602
    call = client.start("own:tool_with_progress")
    assert client.next_event(call) == {"type": "progress", "data": {"message": "0 of 100"}}


def test_a_tokens_patterns_apply(gateway):
    with gateway.connect(token="reader-token") as reader:
        assert [*tools_of(reader)] == ["own:notes_list"]
        assert reader.error("own:add", note="a").code == -32005


@pytest.mark.parametrize("server", ["own", "boxed"])
def test_a_session_sees_nothing_of_anothers_server(gateway, client, server):
    client.call(f"{server}:add", note="mine")
    client.call(f"{server}:learn", name="secret_plan")
    with gateway.connect() as other:
        assert other.call(f"{server}:notes_list") == {"text": ""}
        other.error(f"{server}:die")
        assert f"{server}:secret_plan" not in tools_of(other)
    assert client.call(f"{server}:notes_list") == {"text": "mine"}


def test_a_shared_server_shares_its_state_but_not_its_stderr(gateway, client):
    client.call("common:add", note="private")
    client.call("common:learn", name="extra")
    wait_for_tools(gateway, "common:extra")
    with gateway.connect() as other:
        assert other.call("common:notes_list") == {"text": "private"}
        assert "private" not in other.error("common:die").message
    assert client.call("common:notes_list") == {"text": ""}
    wait_for(lambda: "common:extra" not in tools_of(client))


def test_a_drop_ends_the_server_and_its_children(gateway):
    with gateway.connect() as client:
        facts = about(client, "own")
        about(client, "boxed")
        started = [psutil.Process(facts[key]) for key in ("pid", "child")] + gateway.boxed("sleep")
        assert len(alive(started)) >= 3
        client.start("own:hang")
        client.drop()
    wait_for(lambda: not alive(started))


def test_a_server_gets_only_its_own_secrets(client, gateway):
    own, boxed = about(client, "own"), about(client, "boxed")
    assert own["env"]["NOTES_KEY"] == KEY and own["cwd"] == str(gateway.directory)
    assert boxed["cwd"] == "/workspace" and client.sh(f"kill -0 {boxed['pid']}") == ""
    assert TOKEN not in json.dumps([own, boxed]) and KEY not in json.dumps(boxed)
    client.call("own:add", note=KEY)
    client.error("own:die")
    wait_for(lambda: "last words: [secret]" in gateway.log)


@pytest.mark.parametrize(
    ("tool", "cause"),
    [("own:die", "exited"), ("boxed:die", "last words"), ("boxed:flood", "4194304 bytes")],
)
def test_a_server_that_fails_comes_back(client, tool, cause):
    assert cause in client.error(tool).message
    assert client.call(tool.split(":")[0] + ":add", note="again")["text"] == "again"


def test_a_server_that_hangs_holds_up_nothing_else_and_is_replaced(client):
    hung = psutil.Process(about(client, "common")["pid"])
    call = client.start("common:hang")
    assert client.sh("echo hi") == "hi\n"
    assert "It hung" in client.failure(call).message and not alive([hung])
    assert client.call("common:add", note="again")["text"] == "again"


@pytest.mark.slow
def test_by_url_each_session_has_its_own(gateway, client, tmp_path):
    """The server is the module's gateway."""
    headers = {"Authorization": "Bearer ${FAR_TOKEN}"}
    far = {"url": f"http://127.0.0.1:{gateway.port}/mcp?label=far", "headers": headers}

    def far_sessions():
        return [s for s in client.call("session:list")["sessions"] if s["label"] == "far"]

    config = {"resources": {"far": {"mcp": far}}}
    with run_gateway(tmp_path, config, env={"FAR_TOKEN": TOKEN}) as near:
        wait_for_tools(near, "far:own_add", "far:own_notes_list")
        with near.connect() as one, near.connect() as two:
            assert "mine" in one.call("far:own_add", note="mine")["text"]
            assert "mine" not in two.call("far:own_notes_list")["text"]
            wait_for(lambda: len(far_sessions()) == 2)
        wait_for(lambda: not far_sessions())


class NotesAsJson(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps({"jsonrpc": "2.0", **notes_server.answer(request)}).encode()
        self.send_response(200 if "id" in request else 202)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)


@pytest.mark.expect_traceback("a message of more than")
def test_limits_hold_and_nothing_outlives_a_killed_gateway(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), NotesAsJson) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}"
        resources = {"own": notes(), "web": {"mcp": {"url": url}}}
        config = {"resources": resources, "box": {"limits": {"memory_mb": 128}}}
        with run_gateway(tmp_path, config) as gateway, gateway.connect() as client:
            wait_for_tools(gateway, "own:trigger_tool_change", "web:trigger_tool_change")
            assert "4194304 bytes" in client.error("web:flood").message
            assert client.call("web:add", note="a")["text"] == "a"
            assert "was lost" in client.error("own:hoard").message
            facts = about(client, "own")
            started = [psutil.Process(facts[key]) for key in ("pid", "child")]
            client.next_event(client.start("own:hang"))
            gateway.process.kill()
            wait_for(lambda: not alive(started))
        web.shutdown()


@pytest.mark.slow
def test_by_url_a_server_that_restarts_or_is_away_comes_back(tmp_path):
    port = free_port()
    on_port = ["sh", "-c", f'exec "$@" --port {port}', "-", *towline_command()]
    url = f"http://127.0.0.1:{port}/mcp?token=${{TOWLINE_TOKEN}}"

    def far():
        return run_gateway(tmp_path / "far", {"resources": {"bash": {}}}, command=on_port)

    config = {"resources": {"far": {"mcp": {"url": url}}}}
    with run_gateway(tmp_path / "near", config) as near, near.connect() as client:
        for _ in range(2):
            with far():
                wait_for_tools(near, "far:bash_jobs")
                assert "new session" in client.call("far:bash_jobs")["text"]
        for _ in range(2):
            assert "can't be reached" in client.error("far:bash_jobs").message
        with far():
            assert "new session" in client.call("far:bash_jobs")["text"]
        assert TOKEN not in near.log


@pytest.mark.parametrize(
    ("resource", "cause"),
    [
        ({"mcp": {}}, "either `command` or `url`"),
        ({"mcp": {"command": "server --stdio"}}, r"mcp.command: Expected `array`"),
        ({"mcp": {"url": "ws://h"}}, "must start with http"),
        ({"mcp": {"url": "http://h", "scope": "box"}}, "need a `command`"),
        ({"mcp": {"url": "http://h"}, "backend_class": "a.B"}, "takes the place of"),
        ({"mcp": {"command": ["s", "--k=${A_TOKEN}"], "scope": "box"}}, "holds a secret"),
        ({"mcp": {"command": ["s"], "env": {"API_KEY": KEY}, "scope": "box"}}, "holds a secret"),
    ],
)
def test_a_mistake_stops_the_start(tmp_path, monkeypatch, resource, cause):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "config.json").write_text(json.dumps({"resources": {"notes": resource}}))
    with pytest.raises(ConfigError, match=cause):
        load_registry(load_config(tmp_path / "config.json", {"A_TOKEN": KEY}))
