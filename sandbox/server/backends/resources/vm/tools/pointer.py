"""The `vm:*` tools that work the mouse, as a mixin of the backend."""

from typing import Annotated

from msgspec import Meta

from sandbox.server.backends import tool
from sandbox.server.backends.resources.vm.desktop import Desktop
from sandbox.server.backends.resources.vm.input.keys import Chord, keysyms_of_chord
from sandbox.server.backends.resources.vm.input.pointer import Button
from sandbox.server.backends.resources.vm.screenshots import Coordinate
from sandbox.server.backends.resources.vm.tools.action import action

Distance = Annotated[float, Meta(ge=-100_000, le=100_000)]

PIXELS_PER_NOTCH = 100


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
            button: Which button.
            count: 2 for a double click, 3 for a triple one.
            hold: Keys to hold meanwhile, such as `shift` or `ctrl+alt`.
        """
        await _click(desktop, x, y, button, count, hold)

    @tool("vm:double_click")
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

    @tool("vm:right_click")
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
    async def move(self, desktop: Desktop, x: Coordinate, y: Coordinate) -> None:
        """Move the pointer. Buttons that vm:mouse_down pressed stay down.

        Args:
            x: Pixels from the screen's left edge.
            y: Pixels from its top edge.
        """
        await desktop.pointer.move(x, y)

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
    ) -> None:
        """Press a button at one point, glide to another and let go.

        Args:
            x: Where to start, in pixels from the screen's left edge.
            y: Where to start, from its top edge.
            to_x: Where to end, from the left edge.
            to_y: Where to end, from the top edge.
            button: Which button.
        """
        await desktop.pointer.check(to_x, to_y)
        await desktop.pointer.move(x, y)
        with desktop.releasing():
            desktop.pointer.press(button)
            await desktop.wait_for_window_manager()
            await desktop.pointer.glide(to_x, to_y)

    @tool("vm:scroll")
    @action
    async def scroll(
        self,
        desktop: Desktop,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        delta_x: Distance = 0,
        delta_y: Distance = 0,
    ) -> None:
        """Turn the mouse wheel over a point.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            delta_x: How far to scroll right, or left if negative.
            delta_y: How far to scroll down, or up if negative. Each 100 is one notch of the
                wheel, which is about three lines; a smaller amount is one notch too.
        """
        await desktop.pointer.move(x, y)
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
            button: Which button.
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
        """Let go of a button that vm:mouse_down pressed.

        Args:
            x: Pixels from the screen's left edge. Without x and y, the pointer stays put.
            y: Pixels from its top edge.
            button: Which button.
        """
        await desktop.pointer.move(x, y)
        desktop.pointer.release([button])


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
