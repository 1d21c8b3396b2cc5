"""Anthropic's computer use on a session's desktop: the toolset, and the older single tool."""

import math
from typing import Any, Literal

import msgspec
from anthropic.lib.tools import BetaFunctionToolResultType
from anthropic.tools import ToolError, computer
from anthropic.types.beta import (
    BetaComputerMemberInput,
    BetaComputerMemberName,
    BetaToolUnionParam,
)

from ..errors import RpcError
from ..session import Session
from .anthropic import BuiltInTool, image_block

#: The API shrinks a larger picture for some models, whose coordinates would then miss.
_MAX_SIDE, _MAX_PIXELS = 1568, 1_150_000
#: The range of vm:screenshot's `scale`.
_MIN_SCALE, _MAX_SCALE = 0.05, 4
_CLICKS = {
    "left_click": ("left", 1),
    "right_click": ("right", 1),
    "middle_click": ("middle", 1),
    "double_click": ("left", 2),
    "triple_click": ("left", 3),
}
#: One notch of the wheel, as vm:scroll's `delta_x` and `delta_y`.
_NOTCHES = {"up": (0, -100), "down": (0, 100), "left": (-100, 0), "right": (100, 0)}


class _Input(msgspec.Struct):
    """The parameters of all actions. The gateway refuses a call that lacks what it needs."""

    action: str
    coordinate: tuple[int, int] | None = None
    start_coordinate: tuple[int, int] | None = None
    region: tuple[int, int, int, int] | None = None
    text: str | None = None
    #: The single tool's name for keys to hold during a click.
    key: str | None = None
    repeat: int | None = None
    duration: float = 1
    scroll_direction: Literal["up", "down", "left", "right"] = "down"
    scroll_amount: int = 1


def _scale_to_fit(width: float, height: float) -> float:
    return min(_MAX_SIDE / max(width, height), math.sqrt(_MAX_PIXELS / (width * height)))


class _Desktop:
    """A desktop as the model sees it, which is scaled down if the screen is large."""

    def __init__(self, session: Session) -> None:
        self._call = session.call
        self._scale = 0.0
        self._width = self._height = 0

    async def size(self) -> tuple[int, int]:
        """The size of a screenshot."""
        if not self._scale:
            self._measure(await self._call("vm:screenshot", scale=_MIN_SCALE))
        return round(self._width * self._scale), round(self._height * self._scale)

    async def perform(self, input: _Input) -> computer.BetaComputerMemberResult:
        await self.size()
        if input.action == "screenshot":
            return await self._screenshot()
        if input.action == "zoom" and input.region:
            return await self._zoom(*input.region)
        if input.action == "cursor_position":
            at = await self._call("vm:cursor_position")
            x, y = round(at["x"] * self._scale), round(at["y"] * self._scale)
            return computer.BetaComputerCursorPositionResult(x=x, y=y)
        tool, params = self._translate(input)
        await self._call(tool, **params)
        return None

    def _translate(self, input: _Input) -> tuple[str, dict[str, Any]]:
        """The tool that does an action, and its parameters."""
        at, hold = self._point(input.coordinate), {"hold": input.text or input.key or None}
        match input.action:
            case action if action in _CLICKS:
                button, count = _CLICKS[action]
                return "vm:click", {**at, **hold, "button": button, "count": count}
            case "left_click_drag":
                to = {f"to_{axis}": value for axis, value in at.items()}
                return "vm:drag", {**self._point(input.start_coordinate), **to, **hold}
            case "scroll":
                x, y = (notch * input.scroll_amount for notch in _NOTCHES[input.scroll_direction])
                return "vm:scroll", {**at, **hold, "delta_x": x, "delta_y": y}
            case "mouse_move":
                return "vm:move", at
            case "left_mouse_down":
                return "vm:mouse_down", at
            case "left_mouse_up":
                return "vm:mouse_up", at
            case "key":
                return "vm:key", {"key": input.text, "repeat": input.repeat or 1}
            case "hold_key":
                return "vm:key", {"key": input.text, "seconds": input.duration}
            case "type":
                return "vm:type", {"text": input.text}
            case "wait":
                return "vm:wait", {"seconds": input.duration}
        raise ToolError(f"There is no action {input.action!r} with these parameters.")

    def _point(self, point: tuple[int, int] | None) -> dict[str, int]:
        if point is None:
            return {}
        return {"x": round(point[0] / self._scale), "y": round(point[1] / self._scale)}

    def _measure(self, screenshot: dict[str, Any]) -> None:
        self._width, self._height = screenshot["region"]["width"], screenshot["region"]["height"]
        self._scale = min(_scale_to_fit(self._width, self._height), 1)

    async def _screenshot(self) -> computer.BetaScreenshotResult:
        image = (await self._call("vm:wait", seconds=0, screenshot=True))["screenshot"]  # settled
        self._measure(image)
        if image["scale"] != self._scale:
            image = await self._call("vm:screenshot", scale=self._scale)
            self._scale = image["scale"]
        return computer.BetaScreenshotResult(data=image["data"], media_type=image["mime"])

    async def _zoom(self, *corners: int) -> computer.BetaScreenshotResult:
        x, y, right, bottom = (round(value / self._scale) for value in corners)
        width, height = min(right, self._width) - x, min(bottom, self._height) - y
        if width < 1 or height < 1:
            raise ToolError("`region` is a top left corner on the screen, then a bottom right one.")
        region = {"x": x, "y": y, "width": width, "height": height}
        scale = min(_scale_to_fit(width, height), _MAX_SCALE)
        image = await self._call("vm:screenshot", region=region, scale=scale)
        return computer.BetaScreenshotResult(data=image["data"], media_type=image["mime"])


class ComputerToolset(computer.BetaAsyncAbstractComputerToolset20260801):
    """The computer toolset. `options` are the SDK's, which requires `confirm` for the keyboard."""

    def __init__(self, session: Session, **options: Any) -> None:
        super().__init__(**options)
        self._desktop = _Desktop(session)

    async def execute(
        self,
        context: computer.BetaToolsetCallContext,
        name: BetaComputerMemberName,
        input: BetaComputerMemberInput,
    ) -> computer.BetaComputerMemberResult:
        action = msgspec.convert(input.model_dump(exclude_none=True) | {"action": name}, _Input)
        try:
            return await self._desktop.perform(action)
        except RpcError as error:
            raise ToolError(str(error)) from None


class ComputerTool(BuiltInTool):
    """The single `computer` tool of earlier models. Make it with `await ComputerTool.open(…)`."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._desktop = _Desktop(session)
        self._definition: Any = None

    @classmethod
    async def open(cls, session: Session, type: str = "computer_20251124") -> "ComputerTool":
        """Start the desktop, since the tool's definition states its size."""
        tool = cls(session)
        width, height = await tool._desktop.size()
        size = {"display_width_px": width, "display_height_px": height}
        tool._definition = {"type": type, "name": "computer", **size}
        return tool

    def to_dict(self) -> BetaToolUnionParam:
        definition: BetaToolUnionParam = self._definition
        return definition

    async def _run(self, input: object) -> BetaFunctionToolResultType:
        result = await self._desktop.perform(msgspec.convert(input, _Input))
        if isinstance(result, computer.BetaScreenshotResult):
            return [image_block(result.media_type, result.data)]
        if isinstance(result, computer.BetaComputerCursorPositionResult):
            return f"X={result.x},Y={result.y}"
        return "Done."
