"""The `vm:*` tools that work the mouse, as a mixin of the backend."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from msgspec import Meta, Struct

from sandbox.server.backends import tool
from sandbox.server.backends.resources.vm.desktop import Desktop
from sandbox.server.backends.resources.vm.in_box import service
from sandbox.server.backends.resources.vm.input.keys import Chord, keysyms_of_chord
from sandbox.server.backends.resources.vm.input.pointer import Button
from sandbox.server.backends.resources.vm.screenshots import Coordinate
from sandbox.server.backends.resources.vm.tools.action import action, desktop_of

Distance = Annotated[float, Meta(ge=-100_000, le=100_000)]

PIXELS_PER_NOTCH = 100


class Point(Struct, forbid_unknown_fields=True):
    x: Coordinate
    y: Coordinate


class PointerTools:
    @tool("vm:click")
    @action
    async def click(
        self,
        desktop: Desktop,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        button: Button = "left",
        count: Annotated[int, Meta(ge=1, le=3)] = 1,
        hold: Chord | None = None,
    ) -> None:
        """Click on the desktop.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            count: 2 for a double click, 3 for a triple one.
            hold: Keys to hold meanwhile, such as `shift` or `ctrl+alt`.
        """
        await _click(desktop, x, y, button, count, hold)

    @tool("vm:double_click", for_models=False)
    @action
    async def double_click(
        self, desktop: Desktop, x: Coordinate | None = None, y: Coordinate | None = None
    ) -> None:
        """Double-click with the left button.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
        """
        await _click(desktop, x, y, "left", 2)

    @tool("vm:right_click", for_models=False)
    @action
    async def right_click(
        self, desktop: Desktop, x: Coordinate | None = None, y: Coordinate | None = None
    ) -> None:
        """Click with the right button, which as a rule opens a menu.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
        """
        await _click(desktop, x, y, "right", 1)

    @tool("vm:move")
    @action
    async def move(
        self, desktop: Desktop, x: Coordinate, y: Coordinate, hold: Chord | None = None
    ) -> None:
        """Move the pointer.

        Args:
            hold: Keys to hold meanwhile, such as `shift` or `ctrl+alt`.
        """
        async with _holding(desktop, hold):
            await desktop.pointer.move(x, y)

    @tool("vm:cursor_position", read_only=True)
    async def cursor_position(self, *, session_info: dict[str, Any]) -> Point:
        """Return where the pointer is."""
        desktop = desktop_of(session_info)
        pointer = desktop.pointer
        if desktop.helper:  # a program may have moved it
            await desktop.vnc.flush()
            pointer.x, pointer.y = await desktop.helper.call(service.pointer_position)
        return Point(pointer.x, pointer.y)

    @tool("vm:drag")
    @action
    async def drag(
        self,
        desktop: Desktop,
        x: Coordinate,
        y: Coordinate,
        to_x: Coordinate,
        to_y: Coordinate,
        button: Button = "left",
        via: Annotated[list[Point], Meta(max_length=1000)] | None = None,
        hold: Chord | None = None,
    ) -> None:
        """Press a button at (x, y), glide to (to_x, to_y) and let go.

        Args:
            via: Points to pass through.
            hold: Keys to hold meanwhile, such as `shift` or `ctrl+alt`.
        """
        path = [(point.x, point.y) for point in via or []] + [(to_x, to_y)]
        for point in path:
            await desktop.pointer.check(*point)
        await desktop.pointer.move(x, y)
        async with _holding(desktop, hold):
            desktop.pointer.press(button)
            await desktop.wait_for_window_manager()
            await desktop.pointer.glide(path)

    @tool("vm:scroll")
    @action
    async def scroll(
        self,
        desktop: Desktop,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        delta_x: Distance = 0,
        delta_y: Distance = 0,
        hold: Chord | None = None,
    ) -> None:
        """Turn the mouse wheel over a point.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            delta_x: Right, or left if negative.
            delta_y: Down, or up if negative. 100 is one notch, about three lines.
            hold: Keys to hold meanwhile, such as `shift` or `ctrl+alt`.
        """
        await desktop.pointer.move(x, y)
        async with _holding(desktop, hold):
            desktop.pointer.scroll(_notches(delta_x), _notches(delta_y))

    @tool("vm:mouse_down")
    @action
    async def mouse_down(
        self,
        desktop: Desktop,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        button: Button = "left",
    ) -> None:
        """Press a button, and hold it until vm:mouse_up.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
        """
        await desktop.pointer.move(x, y)
        desktop.pointer.press(button)
        await desktop.wait_for_window_manager()

    @tool("vm:mouse_up")
    @action
    async def mouse_up(
        self,
        desktop: Desktop,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        button: Button = "left",
    ) -> None:
        """Let go of a button.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
        """
        await desktop.pointer.move(x, y)
        desktop.pointer.release([button])


@asynccontextmanager
async def _holding(desktop: Desktop, keys: str | None) -> AsyncIterator[None]:
    """Hold keys during the block. Then release them, and any button that the block pressed."""
    with desktop.releasing():
        await desktop.keyboard.press(keysyms_of_chord(keys) if keys else [])
        yield


async def _click(
    desktop: Desktop,
    x: int | None,
    y: int | None,
    button: Button,
    count: int,
    hold: str | None = None,
) -> None:
    await desktop.pointer.move(x, y)
    async with _holding(desktop, hold):
        for _ in range(count):
            desktop.pointer.press(button)
            desktop.pointer.release([button])
        await desktop.wait_for_window_manager(count)


def _notches(pixels: float) -> int:
    return round(pixels / PIXELS_PER_NOTCH) or (pixels > 0) - (pixels < 0)
