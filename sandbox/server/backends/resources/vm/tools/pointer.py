"""The `vm:*` tools that work the mouse."""

from typing import Annotated, Any

from msgspec import Meta

from sandbox.server.backends import Emit, tool
from sandbox.server.backends.resources.vm.desktop import Desktop
from sandbox.server.backends.resources.vm.input.keys import Chord, keysyms_of_chord
from sandbox.server.backends.resources.vm.input.pointer import Button
from sandbox.server.backends.resources.vm.screenshots import Coordinate
from sandbox.server.backends.resources.vm.tools.results import (
    ActionResult,
    desktop_of,
    finish_action,
)

Distance = Annotated[float, Meta(ge=-100_000, le=100_000)]

PIXELS_PER_NOTCH = 100


class PointerTools:
    @tool("vm:click")
    async def click(
        self,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        button: Button = "left",
        count: Annotated[int, Meta(ge=1, le=3)] = 1,
        hold: Chord | None = None,
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Click on the desktop.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            button: Which button.
            count: 2 for a double click, 3 for a triple one.
            hold: Keys to hold meanwhile, such as `shift` or `ctrl+alt`.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        await _click(desktop, x, y, button, count, hold)
        return await finish_action(desktop, screenshot, emit)

    @tool("vm:double_click")
    async def double_click(
        self,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Double-click with the left button.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        await _click(desktop, x, y, "left", 2)
        return await finish_action(desktop, screenshot, emit)

    @tool("vm:right_click")
    async def right_click(
        self,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Click with the right button, which as a rule opens a menu.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        await _click(desktop, x, y, "right", 1)
        return await finish_action(desktop, screenshot, emit)

    @tool("vm:move")
    async def move(
        self,
        x: Coordinate,
        y: Coordinate,
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Move the pointer. Buttons that vm:mouse_down pressed stay down.

        Args:
            x: Pixels from the screen's left edge.
            y: Pixels from its top edge.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        await desktop.pointer.move(x, y)
        return await finish_action(desktop, screenshot, emit)

    @tool("vm:drag")
    async def drag(
        self,
        x: Coordinate,
        y: Coordinate,
        to_x: Coordinate,
        to_y: Coordinate,
        button: Button = "left",
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Press a button at one point, glide to another and let go.

        Args:
            x: Where to start, in pixels from the screen's left edge.
            y: Where to start, from its top edge.
            to_x: Where to end, from the left edge.
            to_y: Where to end, from the top edge.
            button: Which button.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        await desktop.pointer.check(to_x, to_y)
        await desktop.pointer.move(x, y)
        with desktop.releasing():
            desktop.pointer.press(button)
            await desktop.wait_for_window_manager()
            await desktop.pointer.glide(to_x, to_y)
        return await finish_action(desktop, screenshot, emit)

    @tool("vm:scroll")
    async def scroll(
        self,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        delta_x: Distance = 0,
        delta_y: Distance = 0,
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Turn the mouse wheel over a point.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            delta_x: How far to scroll right, or left if negative.
            delta_y: How far to scroll down, or up if negative. Each 100 is one notch of the
                wheel, which is about three lines; a smaller amount is one notch too.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        await desktop.pointer.move(x, y)
        desktop.pointer.scroll(_notches(delta_x), _notches(delta_y))
        return await finish_action(desktop, screenshot, emit)

    @tool("vm:mouse_down")
    async def mouse_down(
        self,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        button: Button = "left",
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Press a button, and hold it until vm:mouse_up.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            button: Which button.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        await desktop.pointer.move(x, y)
        with desktop.releasing(on_failure_only=True):
            desktop.pointer.press(button)
            await desktop.wait_for_window_manager()
            return await finish_action(desktop, screenshot, emit)

    @tool("vm:mouse_up")
    async def mouse_up(
        self,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        button: Button = "left",
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Let go of a button that vm:mouse_down pressed.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            button: Which button.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        await desktop.pointer.move(x, y)
        desktop.pointer.release([button])
        return await finish_action(desktop, screenshot, emit)


async def _click(
    desktop: Desktop,
    x: int | None,
    y: int | None,
    button: Button,
    count: int,
    hold: str | None = None,
) -> None:
    chord = keysyms_of_chord(hold) if hold else []
    await desktop.pointer.move(x, y)
    with desktop.releasing():
        await desktop.keyboard.press(chord)
        for _ in range(count):
            desktop.pointer.press(button)
            desktop.pointer.release([button])
        await desktop.wait_for_window_manager(count)


def _notches(pixels: float) -> int:
    return round(pixels / PIXELS_PER_NOTCH) or (pixels > 0) - (pixels < 0)
