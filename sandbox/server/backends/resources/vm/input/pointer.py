"""The mouse: where it is, and which buttons are down."""

import math
from collections.abc import Collection
from typing import Literal

import anyio

from sandbox.server.backends import InvalidParams
from sandbox.server.backends.resources.vm.vnc.connection import Vnc

Button = Literal["left", "middle", "right"]

_MASKS: dict[Button, int] = {"left": 1, "middle": 2, "right": 4}
_WHEEL_UP, _WHEEL_DOWN, _WHEEL_LEFT, _WHEEL_RIGHT = 8, 16, 32, 64
_GLIDE_STEPS = 12
_GLIDE_PAUSE = 0.012


class Pointer:
    """Sends mouse events, and tracks the position and the buttons that are down."""

    def __init__(self, vnc: Vnc) -> None:
        self._vnc = vnc
        # VNC doesn't tell where the pointer is, and X starts it in the middle.
        self.x, self.y = vnc.frame.width // 2, vnc.frame.height // 2
        self.held: set[Button] = set()

    async def check(self, x: int, y: int) -> None:
        """Raise InvalidParams if a point is off the screen."""
        if x >= self._vnc.frame.width or y >= self._vnc.frame.height:
            frame = await self._vnc.refresh()  # it may have grown
            if x >= frame.width or y >= frame.height:
                raise InvalidParams(
                    f"({x}, {y}) is off the screen, which is {frame.width}x{frame.height}."
                )

    async def move(self, x: int | None, y: int | None) -> None:
        """Go to a point, if one is given."""
        if x is None and y is None:
            return
        if x is None or y is None:
            raise InvalidParams("Give both x and y, or neither.")
        await self.check(x, y)
        self.x, self.y = x, y
        self._send()

    async def glide(self, path: list[tuple[int, int]]) -> None:
        """Move along a path in steps, since applications don't take a single jump for a drag."""
        steps = math.ceil(_GLIDE_STEPS / len(path))
        for x, y in path:
            from_x, from_y = self.x, self.y
            for step in range(1, steps + 1):
                await self._pause()
                await self.move(
                    from_x + (x - from_x) * step // steps, from_y + (y - from_y) * step // steps
                )
        await self._pause()

    def press(self, button: Button) -> None:
        self.held.add(button)
        self._send()

    def release(self, buttons: Collection[Button]) -> None:
        if self.held.intersection(buttons):
            self.held = self.held.difference(buttons)
            self._send()

    def scroll(self, right: int, down: int) -> None:
        notches = [_WHEEL_DOWN if down > 0 else _WHEEL_UP] * abs(down)
        notches += [_WHEEL_RIGHT if right > 0 else _WHEEL_LEFT] * abs(right)
        for wheel in notches:
            self._send(wheel)
            self._send()

    async def _pause(self) -> None:
        await self._vnc.flush()
        await anyio.sleep(_GLIDE_PAUSE)

    def _send(self, wheel: int = 0) -> None:
        self._vnc.pointer(self.x, self.y, wheel + sum(_MASKS[button] for button in self.held))
