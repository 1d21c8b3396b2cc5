import re
import shlex
import subprocess
import sys
from importlib import import_module
from operator import attrgetter

import pytest

from tests.gateway.client.model_api import LAST_MESSAGE, message, model_api, tool_uses
from tests.harness import ROOT, run_gateway, towline, towline_environment
from tests.test_docs import blocks

PAGE = ROOT / "docs/clients.md"
MODELS_PAGE = ROOT / "docs/models.md"
AGENT_LOOP = ROOT / "examples/agent_loop.py"


def python(gateway, directory, *arguments, program=sys.executable, **env):
    """Run Python where `towline` is the client. tests/test_install.py really installs it."""
    (packages := directory / "packages").mkdir(exist_ok=True)
    if not (packages / "towline").exists():
        (packages / "towline").symlink_to(ROOT / "gateway/client")
    env |= {"TOWLINE_URL": gateway.url, "PYTHONPATH": f"{packages}:{ROOT}"}
    env = towline_environment(directory, env)
    command = [program, *arguments]
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [PAGE, ROOT / "docs/shell.md"], ids=lambda page: page.name)
def test_the_manuals_python(gateway, tmp_path, page):
    assert blocks(page, "python")
    for source in blocks(page, "python"):
        python(gateway, tmp_path, "-c", source)


def test_the_manuals_commands(gateway, tmp_path):
    for line in blocks(PAGE, "sh")[-1].splitlines():
        done = towline(tmp_path, *shlex.split(line)[1:], env={"TOWLINE_URL": gateway.url})
        assert done.returncode == 0 and done.stdout, done.stderr


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_rollouts_through_a_gateway_with_room_for_half(tmp_path):
    config = {"server": {"max_sessions": 50}, "resources": {"bash": {}, "file": {}}}
    with run_gateway(tmp_path, config) as gateway:
        assert python(gateway, tmp_path, ROOT / "examples/rollouts.py") == "25 of 100 passed\n"


def test_the_manuals_first_model_example(gateway, tmp_path):
    source = blocks(MODELS_PAGE, "python")[0]
    assert "hi\n" in python(gateway, tmp_path, "-c", source + "print(text)")


def test_the_agent_loop(gateway, tmp_path):
    whole = tool_uses(("code_run", {"code": "6 * 7"}), ("code_run", {"oops": 1}))
    cut_off = tool_uses(("file_write", {"path": "a", "content": "half"}))
    look = tool_uses(("file_read", {"path": "a"}), ("session:list", {}))
    replies = (
        message("tool_use", *whole),
        message("max_tokens", *cut_off),
        message("tool_use", *look),
    )
    with model_api(*replies, LAST_MESSAGE) as api:
        assert python(gateway, tmp_path, AGENT_LOOP, "model", "task", **api.env) == "Done.\n"
    for tool in api.requests[0]["tools"]:
        assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool["name"])
        assert tool["input_schema"]["type"] == "object"
    answer, *mistakes = (b for turn in api.requests[-1]["messages"][2::2] for b in turn["content"])
    assert answer["tool_use_id"] == "toolu_0" and "value: 42" in answer["content"][0]["text"]
    causes = ["oops", "cut off", "No such file", "no tool named session:list"]
    for mistake, cause in zip(mistakes, causes, strict=True):
        assert mistake["is_error"] and cause in mistake["content"][0]["text"]


def test_the_agent_loop_takes_no_cut_off_text_for_an_answer(gateway, tmp_path):
    with (
        model_api(message("max_tokens", {"type": "text", "text": "The ans"})) as api,
        pytest.raises(AssertionError, match="without an answer: max_tokens"),
    ):
        python(gateway, tmp_path, AGENT_LOOP, "model", "task", **api.env)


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
