"""OpenAI's built-in tools: as items of the Responses API, and through the real SDKs."""

import shutil
import sys

import pytest

from gateway.client import connect
from gateway.client.adapters.openai import respond
from tests.gateway.client.model_api import LAST_RESPONSE, model_api, response
from tests.gateway.client.test_examples import MODELS_PAGE, python
from tests.rigs import rootfs
from tests.sandbox.vm.applications import BUTTON_1, CONTROL, SHIFT, Events, becomes
from tests.test_docs import blocks

SDK = "openai-agents==0.30.0"


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "file": {}, "vm": {}}}


def call(type, number=0, **fields):
    return {
        "type": type,
        "id": f"i{number}",
        "call_id": f"c{number}",
        "status": "completed",
    } | fields


def patch(type, path, number=0, **fields):
    return call("apply_patch_call", number, operation={"type": type, "path": path, **fields})


CALLS = [
    patch("create_file", "a.sh", 1, diff="+echo one\n+exit 3\n+"),
    patch("update_file", "a.sh", 2, diff="@@\n-echo one\n+echo two\n exit 3\n"),
    patch("delete_file", "missing", 3),
    call("shell_call", 4, action={"commands": ["cat a.sh", "sh a.sh"], "max_output_length": 999}),
    call("computer_call", 5, actions=[{"type": "move", "x": 1, "y": 2}], pending_safety_checks=[]),
]


def check(answers):
    assert [answer["call_id"] for answer in answers] == [each["call_id"] for each in CALLS]
    *patches, shell, computer = answers
    assert [answer["status"] for answer in patches] == ["completed", "completed", "failed"]
    assert shell["max_output_length"] == 999
    assert shell["output"] == [
        {"stdout": "echo two\nexit 3\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}},
        {"stdout": "two\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 3}},
    ]
    assert computer["output"]["image_url"].startswith("data:image/png;base64,iVBOR")


async def test_calls_are_answered(url):
    async with connect(url) as session:
        check([await respond(session, each) for each in CALLS])
        assert await respond(session, {"type": "message"}) is None
        slow = call("shell_call", action={"commands": ["sleep 60", "echo"], "timeout_ms": 50})
        (output,) = (await respond(session, slow))["output"]
        assert output["outcome"] == {"type": "timeout"}
        sly = patch("create_file", "b", diff="+b\n*** Delete File: a.sh")
        assert (await respond(session, sly))["status"] == "failed"
        assert await session.download("a.sh")


async def test_every_action(url, client):
    events, at = Events(client), {"x": 100, "y": 200}
    path = [{"x": 100, "y": 100}, {"x": 500, "y": 100}, {"x": 500, "y": 400}]
    actions = [
        {"type": "click", "button": "wheel", "keys": ["CTRL"], **at},
        {"type": "double_click", **at},
        {"type": "scroll", "scroll_x": 0, "scroll_y": 200, **at},
        {"type": "drag", "path": path, "keys": ["SHIFT"]},
        {"type": "keypress", "keys": ["CTRL", "A"]},
        {"type": "keypress", "keys": ["B"]},
        {"type": "type", "text": "c"},
        {"type": "screenshot"},
    ]
    item = call("computer_call", actions=actions, pending_safety_checks=[{"id": "s"}])
    async with connect(url, session=client.call("session:info")["id"]) as session:
        with pytest.raises(PermissionError):
            await respond(session, item)
        answer = await respond(session, item, acknowledge=True)
    assert answer["acknowledged_safety_checks"] == [{"id": "s"}]
    buttons = [(2, CONTROL), (1, 0), (1, 0), (5, 0), (5, 0), (1, SHIFT)]
    becomes(events.presses, [*buttons, ("a", CONTROL), ("b", 0), ("c", 0)])
    assert ("MotionNotify", "", BUTTON_1 | SHIFT, (500, 100)) in events.all()


@pytest.fixture(scope="module")
def sdk_python():
    """The Python of an environment that has OpenAI's SDKs, and what the client needs."""

    def build(link):
        shutil.rmtree(folder := link.with_suffix(".env"), ignore_errors=True)
        rootfs.run(sys.executable, "-m", "venv", "--without-pip", folder)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
        rootfs.run(*pip, "install", "--no-compile", SDK, "msgspec")
        link.symlink_to(folder)

    return rootfs.cached("openai-agents", (SDK, sys.version), build).resolve() / "bin/python"


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("example", [2, 3], ids=["responses", "agents"])
def test_the_manuals_examples(gateway, tmp_path, sdk_python, example):
    source = blocks(MODELS_PAGE, "python")[example]
    with model_api(*map(response, CALLS), LAST_RESPONSE) as api:
        assert python(gateway, tmp_path, "-c", source, program=sdk_python, **api.env) == "Done.\n"
    assert {tool["type"] for tool in api.requests[0]["tools"]} == {
        "shell",
        "apply_patch",
        "computer",
    }
    check([request["input"][-1] for request in api.requests[1:]])
