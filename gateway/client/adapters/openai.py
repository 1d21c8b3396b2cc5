"""The shell, apply_patch and computer tools of OpenAI's Responses API. It needs no SDK."""

import re
from typing import Any

from ..errors import InvalidParams, RpcError
from ..session import Session

_VERBS = {"create_file": "Add", "update_file": "Update", "delete_file": "Delete"}
_OTHER_FILE = re.compile(r"^\*\*\* (\w+ File|Move to):", re.MULTILINE)
#: VNC has no such buttons, so these keys do their work.
_SIDE_BUTTONS = {"back": "alt+Left", "forward": "alt+Right"}


async def respond(session: Session, item: Any, *, acknowledge: bool = False) -> Any:
    """Run one item of a response's `output`, and return the input item that answers it.

    Returns None unless it is a `shell_call`, an `apply_patch_call` or a `computer_call`.

    Args:
        item: A dict, or the SDK's object.
        acknowledge: Run a computer call despite its `pending_safety_checks`. Otherwise they raise
            PermissionError.
    """
    call = item if isinstance(item, dict) else item.model_dump(exclude_none=True)
    fields: dict[str, Any]
    match call.get("type"):
        case "shell_call":
            action = call["action"]
            fields = {
                "output": await run_commands(session, action["commands"], action.get("timeout_ms")),
                "max_output_length": action.get("max_output_length"),  # the API does the cutting
            }
        case "apply_patch_call":
            operation = call["operation"]
            fields = await apply_patch(
                session, operation["type"], operation["path"], operation.get("diff")
            )
        case "computer_call":
            fields = await _use_computer(Computer(session), call, acknowledge)
        case _:
            return None
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], **fields}


async def run_commands(
    session: Session, commands: list[str], timeout_ms: int | None
) -> list[dict[str, Any]]:
    """Run commands in turn in the main shell, each with the timeout, until one runs out of time."""
    timeout = timeout_ms / 1000 if timeout_ms else None
    outputs = []
    for command in commands:
        try:
            result = await session.call("bash:run", command=command, timeout=timeout, stream=False)
        except RpcError as error:
            result = {"stdout": "", "stderr": str(error), "exit_code": 1, "timed_out": False}
        exited = {"type": "exit", "exit_code": result["exit_code"]}
        outcome = {"type": "timeout"} if result["timed_out"] else exited
        outputs.append({"stdout": result["stdout"], "stderr": result["stderr"], "outcome": outcome})
        if result["timed_out"]:
            break
    return outputs


async def apply_patch(
    session: Session, type: str, path: str, diff: str | None, move_to: str | None = None
) -> dict[str, str]:
    """Create, update or delete a file, and return the `status` and `output` for the model."""
    diff = (diff or "").replace("\r\n", "\n").removesuffix("\n").removesuffix("\n*** End Patch")
    if type == "create_file":  # here a last, empty line is how the final newline is written
        diff = diff.removesuffix("\n+")
    # An application may have approved the call by its `path`.
    if "\n" in path + (move_to or "") or _OTHER_FILE.search(diff):
        return {"status": "failed", "output": "An operation changes only the file at its `path`."}
    lines = [f"*** {_VERBS[type]} File: {path}", move_to and f"*** Move to: {move_to}", diff]
    try:
        result = await session.call("file:patch", patch="\n".join(filter(None, lines)))
    except RpcError as error:
        return {"status": "failed", "output": str(error)}
    changes = [f"{file['change']} {file['path']}" for file in result["files"]]
    return {"status": "completed", "output": "\n".join(changes) or "Nothing changed."}


class Computer:
    """A session's desktop, with a method for each action. `keys` are held meanwhile."""

    #: Only the preview of the tool is told these.
    environment = dimensions = None

    def __init__(self, session: Session) -> None:
        self._call = session.call

    async def picture(self) -> dict[str, Any]:
        """The screen, once it has settled."""
        result = await self._call("vm:wait", seconds=0, screenshot=True)
        return dict(result["screenshot"])

    async def screenshot(self) -> str:
        return str((await self.picture())["data"])

    async def click(self, x: int, y: int, button: str, *, keys: list[str] | None = None) -> None:
        if button in _SIDE_BUTTONS:
            await self.move(x, y)
            await self.keypress([*(keys or []), _SIDE_BUTTONS[button]])
        else:
            button = "middle" if button == "wheel" else button
            await self._call("vm:click", x=x, y=y, button=button, hold=_chord(keys))

    async def double_click(self, x: int, y: int, *, keys: list[str] | None = None) -> None:
        await self._call("vm:click", x=x, y=y, count=2, hold=_chord(keys))

    async def scroll(
        self, x: int, y: int, scroll_x: int, scroll_y: int, *, keys: list[str] | None = None
    ) -> None:
        deltas = {"delta_x": scroll_x, "delta_y": scroll_y}
        await self._call("vm:scroll", x=x, y=y, hold=_chord(keys), **deltas)

    async def move(self, x: int, y: int, *, keys: list[str] | None = None) -> None:
        await self._call("vm:move", x=x, y=y, hold=_chord(keys))

    async def drag(self, path: list[tuple[int, int]], *, keys: list[str] | None = None) -> None:
        if len(path) < 2:
            raise InvalidParams("A drag's `path` needs at least two points.")
        start, *via, end = ({"x": x, "y": y} for x, y in path)
        to = {"to_x": end["x"], "to_y": end["y"]}
        await self._call("vm:drag", via=via, hold=_chord(keys), **start, **to)

    async def keypress(self, keys: list[str]) -> None:
        await self._call("vm:key", key=_chord(keys))

    async def type(self, text: str) -> None:
        await self._call("vm:type", text=text)

    async def wait(self) -> None:
        await self._call("vm:wait")


def _chord(keys: list[str] | None) -> str | None:
    """The model names keys in capitals, as they are on a keyboard, and means no Shift by it."""
    return "+".join(keys).lower() if keys else None


async def _use_computer(
    computer: Computer, call: dict[str, Any], acknowledge: bool
) -> dict[str, Any]:
    checks = call.get("pending_safety_checks") or []
    if checks and not acknowledge:
        raise PermissionError(f"Pass acknowledge=True once a person has seen these: {checks}")
    for action in call.get("actions") or filter(None, [call.get("action")]):
        params = dict(action)
        name = params.pop("type")
        if name == "drag":
            params["path"] = [(point["x"], point["y"]) for point in params["path"]]
        if name in ("click", "double_click", "scroll", "move", "drag", "keypress", "type", "wait"):
            await getattr(computer, name)(**params)
        elif name != "screenshot":
            raise InvalidParams(f"There is no computer action {name!r}.")
    image = await computer.picture()
    url = f"data:{image['mime']};base64,{image['data']}"
    output = {"output": {"type": "computer_screenshot", "image_url": url}}
    return output | {"acknowledged_safety_checks": checks} if checks else output
