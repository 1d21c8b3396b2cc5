import json
import os
import re
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from operator import attrgetter

import pytest

from tests.harness import ROOT, run_gateway, towline, towline_environment
from tests.test_docs import blocks

PAGE = ROOT / "docs/clients.md"


def python(gateway, directory, *arguments, **env):
    """Run Python where `towline` is the client. tests/test_install.py really installs it."""
    (packages := directory / "packages").mkdir(exist_ok=True)
    if not (packages / "towline").exists():
        (packages / "towline").symlink_to(ROOT / "gateway/client")
    env |= {"TOWLINE_URL": gateway.url, "PYTHONPATH": f"{packages}:{ROOT}"}
    env = towline_environment(directory, env)
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [PAGE, ROOT / "README.md"], ids=lambda page: page.name)
def test_the_manuals_python(gateway, tmp_path, page):
    assert blocks(page, "python")
    for source in blocks(page, "python"):
        python(gateway, tmp_path, "-c", source)


def test_the_manuals_commands(gateway, tmp_path):
    for line in blocks(PAGE, "sh")[-1].splitlines():
        done = towline(tmp_path, *shlex.split(line)[1:], env={"TOWLINE_URL": gateway.url})
        assert done.returncode == 0 and done.stdout, done.stderr


@pytest.mark.timeout(400)
def test_rollouts_through_a_gateway_with_room_for_half(tmp_path):
    config = {"server": {"max_sessions": 50}, "resources": {"bash": {}, "file": {}}}
    with run_gateway(tmp_path, config) as gateway:
        assert python(gateway, tmp_path, ROOT / "examples/rollouts.py") == "25 of 100 passed\n"


class MessagesApi(BaseHTTPRequestHandler):
    """Stands in for the paid model: it calls two tools, and then repeats what they answered."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == "/v1/messages" and "stand-in" in str(self.headers)
        for tool in request["tools"]:
            assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool["name"])
            assert tool["input_schema"]["type"] == "object"
        if len(request["messages"]) == 1:
            inputs = [{"code": "6 * 7"}, {"oops": 1}]
            content = [
                {"type": "tool_use", "id": f"toolu_{n}", "name": "code_run", "input": input}
                for n, input in enumerate(inputs)
            ]
        else:
            content = [{"type": "text", "text": json.dumps(request["messages"][-1]["content"])}]
        message = {"id": "msg_1", "type": "message", "role": "assistant", "content": content}
        message |= {"model": request["model"], "usage": {"input_tokens": 1, "output_tokens": 1}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(message).encode())


def test_the_agent_loop(gateway, tmp_path):
    with HTTPServer(("127.0.0.1", 0), MessagesApi) as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        env = {name: None for name in os.environ if name.startswith("ANTHROPIC_")}
        env |= {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{api.server_port}", "no_proxy": "*"}
        env |= {"ANTHROPIC_API_KEY": "stand-in"}
        try:
            said = python(
                gateway, tmp_path, ROOT / "examples/agent_loop.py", "model", "task", **env
            )
        finally:
            api.shutdown()
    answer, mistake = json.loads(said)
    assert answer["tool_use_id"] == "toolu_0"
    assert json.loads(answer["content"][0]["text"])["value"] == "42"
    assert mistake["is_error"] and "oops" in mistake["content"]


#: Each import that the manual of 0.2.0 shows, and the attributes that it uses of them.
DOCUMENTED_IN_0_2 = {
    "gateway.client": """
        connect connect_sync Session.call Session.stream Session.upload Session.download
        SyncSession.call SyncSession.stream SyncSession.upload SyncSession.download
        Stream.result Stream.cancel SyncStream.result SyncStream.cancel Event.type Event.data
        RpcError UnknownTool InvalidParams ToolError.code TimedOut Unavailable OverLimit
        NotPermitted Cancelled InternalError ConnectionFailed Refused ConnectionLost
    """,
    "gateway.client.images": "replace_images",
    "sandbox.server.backends": """
        Backend.warmup Backend.initialize Backend.cleanup Backend.shutdown Backend.needs_box
        Box.run Box.spawn Box.read_file Box.write_file Box.connect Emit Image
        ToolError InvalidParams TimedOut Unavailable OverLimit NotPermitted
    """,
    "sandbox.server.backends.tools": "register_api_tool",
    "sandbox.server.core.decorators": "tool",
}


@pytest.mark.parametrize("module", DOCUMENTED_IN_0_2)
def test_what_an_earlier_manual_showed_is_still_there(module):
    attrgetter(*DOCUMENTED_IN_0_2[module].split())(import_module(module))
