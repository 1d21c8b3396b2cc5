"""Anthropic's built-in tools, driven by the real SDK."""

import base64
import io

import PIL.Image
import pytest
from anthropic.tools import ToolError
from anthropic.types.beta import BetaToolUseBlock

from gateway.client import connect
from gateway.client.adapters.anthropic import TextEditor
from gateway.client.adapters.anthropic_computer import ComputerTool, ComputerToolset
from tests.gateway.client.model_api import LAST_MESSAGE, message, model_api, tool_uses
from tests.gateway.client.test_examples import MODELS_PAGE, python
from tests.sandbox.vm.applications import CONTROL, SHIFT, Events, becomes
from tests.test_docs import blocks

EDITOR = "str_replace_based_edit_tool"


@pytest.fixture(scope="module")
def config():
    return {"resources": {"bash": {}, "file": {}, "vm": {}}}


@pytest.fixture
async def session(url, client):
    async with connect(url, session=client.call("session:info")["id"]) as joined:
        yield joined


def size_of(block):
    return PIL.Image.open(io.BytesIO(base64.b64decode(block["source"]["data"]))).size


def test_the_manuals_tool_runner(gateway, tmp_path):
    calls = tool_uses(
        (EDITOR, {"command": "create", "path": "a.py", "file_text": "print(6 * 7)\n"}),
        ("bash", {"command": "x=set; python3 a.py"}),
        ("bash", {"restart": True}),
        ("bash", {"command": "echo ${x:-unset}; exit 3"}),
        (EDITOR, {"command": "view"}),
    )
    look = tool_uses(("screenshot", {}), toolset_name="computer")
    with model_api(message("tool_use", *calls), message("tool_use", *look), LAST_MESSAGE) as api:
        python(gateway, tmp_path, "-c", blocks(MODELS_PAGE, "python")[1], **api.env)
    first, second, third = api.requests
    assert len(first["tools"]) == 3
    _, answer, _, failure, mistake = second["messages"][-1]["content"]
    assert "42\n" in answer["content"]
    assert "unset\n" in failure["content"] and "exit_code: 3" in failure["content"]
    assert mistake["is_error"] and "`path`" in mistake["content"]
    assert size_of(third["messages"][-1]["content"][0]["content"][0]) == (1280, 800)


async def test_the_text_editor(session):
    async def edit(command, path='d/é "a"', **input):
        return await TextEditor(session).call({"command": command, "path": path, **input})

    await edit("create", file_text="one\r\ntwo\r\ntwo")
    await edit("insert", insert_line=0, insert_text="++ zero\n")
    await edit("insert", insert_line=4, insert_text="x\ny")
    assert "2: 1" in await edit("str_replace", old_str="one", new_str="1")
    assert await session.download('d/é "a"') == b"++ zero\r\n1\r\ntwo\r\ntwo\r\nx\r\ny"
    assert await edit("view", view_range=[2, 3]) == "2: 1\r\n3: two\r\n"
    assert await edit("view", view_range=[6, -1]) == "6: y"
    assert (await edit("view", ".")).endswith('\nd/\nd/é "a"')
    with pytest.raises(ToolError, match=r"`old_str` is in .* 2 times.* out\.\n3: two"):
        await edit("str_replace", old_str="two")
    with pytest.raises(ToolError, match="the file has 6"):
        await edit("insert", insert_line=7, insert_text="z")
    await edit("create", "long", file_text="x\n" * 3000)
    assert (await edit("view", "long")).endswith("[Cut off at line 2001. Use `view_range`.]")
    PIL.Image.new("RGB", (4000, 100)).save(file := io.BytesIO(), "PNG")
    await session.upload(file.getvalue(), "wide.png")
    assert size_of((await edit("view", "wide.png"))[0]) == (2000, 50)


async def test_every_action_on_a_screen_that_is_scaled_down(session, client):
    client.call("session:open", resource="vm", options={"width": 3136, "height": 800})
    events = Events(client, geometry="3136x800+0+0")
    toolset = ComputerToolset(session, confirm=lambda call: True)

    async def act(name, **input):
        (block,) = tool_uses((name, input), toolset_name="computer")
        result = await toolset.tool_result(BetaToolUseBlock(**block))
        assert not result.get("is_error"), result
        return result["content"][0]

    await act("left_click", coordinate=[1000, 100], text="ctrl")
    for name in "right_click", "middle_click", "double_click", "triple_click":
        await act(name)
    await act("scroll", scroll_direction="up", scroll_amount=2, text="shift")
    await act("left_click_drag", start_coordinate=[50, 50], coordinate=[100, 150], text="shift")
    await act("left_mouse_down")
    await act("mouse_move", coordinate=[300, 200])
    await act("left_mouse_up")
    await act("key", text="Page_Down", repeat=2)
    await act("hold_key", text="Left", duration=0)
    await act("type", text="a")
    await act("wait", duration=0)
    pressed = [(1, CONTROL), (3, 0), (2, 0), *[(1, 0)] * 5, *[(4, SHIFT)] * 2, (1, SHIFT), (1, 0)]
    becomes(events.presses, [*pressed, ("Next", 0), ("Next", 0), ("Left", 0), ("a", 0)])
    places = [at for _, _, at in events.buttons()]
    assert places[0] == (2000, 200)
    assert places[-4:] == [(100, 100), (200, 300), (200, 300), (600, 400)]
    assert "X=300,Y=200" in (await act("cursor_position"))["text"]
    assert size_of(await act("screenshot")) == (1568, 400)
    assert size_of(await act("zoom", region=[0, 0, 100, 50])) == (800, 400)

    single = await ComputerTool.open(session)
    assert single.to_dict()["display_width_px"] == 1568
    await single.call({"action": "left_click", "coordinate": [70, 80], "key": "shift"})
    becomes(lambda: events.presses()[-1], (1, SHIFT))
    assert await single.call({"action": "cursor_position"}) == "X=70,Y=80"
    with pytest.raises(ToolError, match="off the screen"):
        await single.call({"action": "mouse_move", "coordinate": [1600, 0]})
