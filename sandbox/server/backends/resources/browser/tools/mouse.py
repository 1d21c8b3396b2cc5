"""Clicking, hovering, scrolling and dragging."""

from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from sandbox.server.backends import tool
from sandbox.server.backends.resources.browser.page.direct import Button
from sandbox.server.backends.resources.browser.page.keys import holding, modifiers_of
from sandbox.server.backends.resources.browser.page.scripts import SCROLL_POSITION, TWO_FRAMES
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.page.targets import (
    ActionTarget,
    aim,
    click_when_ready,
)
from sandbox.server.backends.resources.browser.types import (
    PageState,
    Pixels,
    Ref,
    ScrollPosition,
    Selector,
)

_DRAG_STEPS = 5
_DOWNLOAD_LINK = "xpath=ancestor-or-self::a[@download]"


class MouseTools:
    @tool("browser:click")
    async def click(
        self,
        ref: Ref | None = None,
        selector: Selector | None = None,
        x: Pixels | None = None,
        y: Pixels | None = None,
        button: Button = "left",
        count: Annotated[int, Meta(ge=1, le=3)] = 1,
        hold: Annotated[str, Meta(max_length=64)] | None = None,
        phase: Literal["down", "up"] | None = None,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Click an element or a point, and return the `changes` and `events` that followed.

        Args:
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            x: Pixels from the viewport's left, in place of `ref`.
            y: Pixels from its top.
            count: 2 for a double click.
            hold: Keys to hold meanwhile, such as `Shift` or `Control+Alt`.
            phase: Only press the button, or only release it.
            snapshot: True for the whole tree, false for none.
        """
        target = ActionTarget(session_info["actions"], ref, selector, x, y)
        modifiers = modifiers_of(hold or "")

        async def click(tab: Tab) -> None:
            mouse = tab.page.mouse
            if phase:
                is_aimed = ref or selector or target.point
                if is_aimed and phase == "down":
                    await target.move_pointer(tab)
                elif is_aimed:
                    await mouse.move(*await target.position(tab), steps=_DRAG_STEPS)
                send = mouse.down if phase == "down" else mouse.up
                return await send(button=button, click_count=count)
            if target.point:
                return await mouse.click(*target.point, button=button, click_count=count)
            if spot := await target.direct(tab).click(button, count):
                downloads = spot.downloads
            else:
                element = await target.require_element(tab)
                downloads = await element.locator(_DOWNLOAD_LINK).count() > 0
                await click_when_ready(element, target.timeout_ms, button, count)
            if downloads and button == "left":
                # Such a link announces nothing until its server has answered.
                target.actions.window.settler.expect_download()
            return None

        async def hold_and_click(tab: Tab) -> None:
            async with holding(tab.page.keyboard, modifiers):
                await click(tab)

        return await target.actions.act(hold_and_click, snapshot)

    @tool("browser:hover")
    async def hover(
        self,
        ref: Ref | None = None,
        selector: Selector | None = None,
        x: Pixels | None = None,
        y: Pixels | None = None,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Move the mouse over an element or to a point.

        Args:
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            x: Pixels from the viewport's left, in place of `ref`.
            y: Pixels from its top.
            snapshot: True for the whole tree, false for none.
        """
        target = ActionTarget(session_info["actions"], ref, selector, x, y)

        async def hover(tab: Tab) -> None:
            if target.point:
                return await tab.page.mouse.move(*target.point)
            if await target.direct(tab).hover():
                return None
            element, options = await aim(await target.require_element(tab), target.timeout_ms)
            return await element.hover(**options)

        return await target.actions.act(hover, snapshot)

    @tool("browser:scroll")
    async def scroll(
        self,
        delta_x: Pixels = 0,
        delta_y: Pixels = 0,
        ref: Ref | None = None,
        selector: Selector | None = None,
        x: Pixels | None = None,
        y: Pixels | None = None,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Turn the wheel over an element, a point or the middle of the viewport.

        An element is first brought into view. With no parameters, go down a screen.

        Args:
            delta_x: Pixels right, or left if negative.
            delta_y: Pixels down, or up if negative.
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            x: Pixels from the viewport's left, in place of `ref`.
            y: Pixels from its top.
            snapshot: True for the whole tree, false for none.
        """
        target = ActionTarget(session_info["actions"], ref, selector, x, y)
        size = target.actions.window.options.viewport
        if not (delta_x or delta_y or ref or selector):
            delta_y = size.height * 7 // 8

        async def scroll(tab: Tab) -> None:
            aimed = ref or selector or target.point
            point = await target.position(tab) if aimed else (size.width / 2, size.height / 2)
            if delta_x or delta_y:
                await tab.page.mouse.move(*point)
                await tab.page.mouse.wheel(delta_x, delta_y)
                await tab.evaluate(TWO_FRAMES)

        state = await target.actions.act(scroll, snapshot, scrolls=True)
        if not state.dialog:
            position = await target.actions.run(lambda tab: tab.evaluate(SCROLL_POSITION))
            with suppress(msgspec.DecodeError):  # the page has left, or has broken the script
                state.scroll = msgspec.json.decode(str(position), type=ScrollPosition)
        return state

    @tool("browser:drag")
    async def drag(
        self,
        ref: Ref | None = None,
        selector: Selector | None = None,
        x: Pixels | None = None,
        y: Pixels | None = None,
        to_ref: Ref | None = None,
        to_selector: Selector | None = None,
        to_x: Pixels | None = None,
        to_y: Pixels | None = None,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Drag from an element or point to the one that the `to_` parameters name.

        Args:
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            x: Pixels from the viewport's left, in place of `ref`.
            y: Pixels from its top.
            snapshot: True for the whole tree, false for none.
        """
        source = ActionTarget(session_info["actions"], ref, selector, x, y)
        goal = ActionTarget(source.actions, to_ref, to_selector, to_x, to_y, prefix="to_")

        async def drag(tab: Tab) -> None:
            mouse = tab.page.mouse
            await goal.position(tab)  # so that a wrong one fails before the button is down
            await source.move_pointer(tab)
            await mouse.down()
            try:
                await mouse.move(*await goal.position(tab), steps=_DRAG_STEPS)
            finally:
                await mouse.up()

        return await source.actions.act(drag, snapshot)
