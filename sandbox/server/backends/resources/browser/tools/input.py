"""The mouse, the keyboard and dialogs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from sandbox.server.backends import InvalidParams, ToolError
from sandbox.server.backends.resources.browser.calls import Calls
from sandbox.server.backends.resources.browser.keys import holding, keys_of, modifiers_of
from sandbox.server.backends.resources.browser.results import PageState, Pixels, Ref, Selector
from sandbox.server.backends.resources.browser.scripts import REFUSING_TYPE, TWO_FRAMES
from sandbox.server.backends.resources.browser.tab import Tab
from sandbox.server.backends.resources.browser.targets import Target, is_ready
from sandbox.server.core.decorators import tool

if TYPE_CHECKING:
    from playwright.async_api import Locator

#: Longer text is pasted, as each key takes a few milliseconds.
_MAX_KEYSTROKES = 200
_DRAG_STEPS = 5
#: Such a field turns empty when it is given anything else.
_FORMATS = {
    "date": "2030-12-31",
    "time": "23:59",
    "datetime-local": "2030-12-31T23:59",
    "month": "2030-12",
    "week": "2030-W52",
}
_FORMATTED_FIELD = "xpath=self::input[{}]".format(" or ".join(f"@type='{t}'" for t in _FORMATS))
_DOWNLOAD_LINK = "xpath=ancestor-or-self::a[@download]"


class InputTools:
    @tool("browser:click")
    async def click(
        self,
        ref: Ref | None = None,
        selector: Selector | None = None,
        x: Pixels | None = None,
        y: Pixels | None = None,
        button: Literal["left", "middle", "right"] = "left",
        count: Annotated[int, Meta(ge=1, le=3)] = 1,
        hold: Annotated[str, Meta(max_length=64)] | None = None,
        snapshot: bool = True,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Click an element or a point, and return the page with the `events` that followed.

        Args:
            ref: An element's ref in the last snapshot, such as `e12`.
            selector: A CSS or Playwright selector that matches one element.
            x: Pixels from the viewport's left, as in a screenshot.
            y: Pixels from its top.
            button: Which button to press.
            count: 2 for a double click.
            hold: Keys to hold meanwhile, such as `Shift` or `Control+Alt`.
            snapshot: Whether to return the accessibility tree.
        """
        target = Target(session_info["calls"], ref, selector, x, y)
        modifiers = modifiers_of(hold or "")

        async def click(tab: Tab) -> None:
            if target.point:
                return await tab.page.mouse.click(*target.point, button=button, click_count=count)
            element = await target.require_element(tab)
            ready = await is_ready(element)
            # Such a link announces nothing until its server has answered.
            downloads = button == "left" and await element.locator(_DOWNLOAD_LINK).count()
            await element.click(
                button=button,
                click_count=count,
                force=ready,
                no_wait_after=True,
                timeout=target.patience,
            )
            return target.calls.window.expect_download() if downloads else None

        async def hold_and_click(tab: Tab) -> None:
            async with holding(tab.page.keyboard, modifiers):
                await click(tab)

        return await target.calls.act(hold_and_click, snapshot)

    @tool("browser:type")
    async def type_text(
        self,
        text: Annotated[str, Meta(max_length=1_000_000)],
        ref: Ref | None = None,
        selector: Selector | None = None,
        submit: bool = False,
        snapshot: bool = True,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Replace a field's text. With no ref or selector, type key by key where the focus is.

        For a field that reacts only to keys, as some suggestion lists do, click it and then type
        with no ref.

        Args:
            text: What to type.
            ref: The field's ref in the last snapshot.
            selector: A CSS or Playwright selector that matches one field.
            submit: Whether to press Enter afterwards.
            snapshot: Whether to return the accessibility tree.
        """
        target = Target(session_info["calls"], ref, selector)

        async def type_text(tab: Tab) -> None:
            keyboard = tab.page.keyboard
            if element := await target.element(tab):
                if text.strip() and await element.locator(_FORMATTED_FIELD).count():
                    await _check_format(element, text, target.patience)
                await element.fill(text, timeout=target.patience)
            elif len(text) > _MAX_KEYSTROKES:
                await keyboard.insert_text(text)
            else:
                await keyboard.type(text.replace("\r\n", "\n"))
            if submit:
                await keyboard.press("Enter")

        return await target.calls.act(type_text, snapshot)

    @tool("browser:press")
    async def press(
        self,
        key: Annotated[str, Meta(min_length=1, max_length=64)],
        ref: Ref | None = None,
        selector: Selector | None = None,
        snapshot: bool = True,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Press a key, or several together.

        Args:
            key: Such as `Enter`, `ArrowDown`, `a` or `Control+Shift+K`.
            ref: An element to focus first.
            selector: The same, as a CSS or Playwright selector.
            snapshot: Whether to return the accessibility tree.
        """
        from playwright.async_api import Error

        target = Target(session_info["calls"], ref, selector)
        *held, last = keys_of(key)

        async def press(tab: Tab) -> None:
            if element := await target.element(tab):
                await element.focus(timeout=target.patience)
            try:
                async with holding(tab.page.keyboard, held):
                    await tab.page.keyboard.press(last)
            except Error as error:
                if "Unknown key" not in error.message or len(key) > 1:
                    raise
                await tab.page.keyboard.insert_text(key)  # a letter that the US layout lacks

        return await target.calls.act(press, snapshot)

    @tool("browser:select")
    async def select(
        self,
        values: Annotated[list[str], Meta(max_length=1000)] | str,
        ref: Ref | None = None,
        selector: Selector | None = None,
        snapshot: bool = True,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Choose from a drop-down list (a `<select>`).

        Args:
            values: The label or value of the option, or of several.
            ref: The list's ref in the last snapshot.
            selector: A CSS or Playwright selector that matches one list.
            snapshot: Whether to return the accessibility tree.
        """
        target = Target(session_info["calls"], ref, selector)

        async def select(tab: Tab) -> None:
            await (await target.require_element(tab)).select_option(values, timeout=target.patience)

        return await target.calls.act(select, snapshot)

    @tool("browser:hover")
    async def hover(
        self,
        ref: Ref | None = None,
        selector: Selector | None = None,
        x: Pixels | None = None,
        y: Pixels | None = None,
        snapshot: bool = True,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Move the mouse over an element or to a point.

        Args:
            ref: An element's ref in the last snapshot.
            selector: A CSS or Playwright selector that matches one element.
            x: Pixels from the viewport's left.
            y: Pixels from its top.
            snapshot: Whether to return the accessibility tree.
        """
        target = Target(session_info["calls"], ref, selector, x, y)

        async def hover(tab: Tab) -> None:
            if target.point:
                return await tab.page.mouse.move(*target.point)
            element = await target.require_element(tab)
            return await element.hover(force=await is_ready(element), timeout=target.patience)

        return await target.calls.act(hover, snapshot)

    @tool("browser:scroll")
    async def scroll(
        self,
        delta_x: Pixels = 0,
        delta_y: Pixels = 0,
        ref: Ref | None = None,
        selector: Selector | None = None,
        x: Pixels | None = None,
        y: Pixels | None = None,
        snapshot: bool = True,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Turn the wheel over an element, a point or the middle of the viewport.

        An element is first brought into view. With no element and no distance, go down a screen.

        Args:
            delta_x: Pixels to the right, or to the left if negative.
            delta_y: Pixels down, or up if negative.
            ref: An element's ref in the last snapshot.
            selector: A CSS or Playwright selector that matches one element.
            x: Pixels from the viewport's left.
            y: Pixels from its top.
            snapshot: Whether to return the accessibility tree.
        """
        target = Target(session_info["calls"], ref, selector, x, y)
        size = target.calls.window.options.viewport
        if not (delta_x or delta_y or ref or selector):
            delta_y = size.height * 7 // 8

        async def scroll(tab: Tab) -> None:
            aimed = ref or selector or target.point
            point = await target.position(tab) if aimed else (size.width / 2, size.height / 2)
            if delta_x or delta_y:
                await tab.page.mouse.move(*point)
                await tab.page.mouse.wheel(delta_x, delta_y)
                await tab.evaluate(TWO_FRAMES)

        return await target.calls.act(scroll, snapshot)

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
        snapshot: bool = True,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Drag from one element or point to another.

        Args:
            ref: The element to drag, by its ref in the last snapshot.
            selector: The same, as a CSS or Playwright selector.
            x: Where to start instead, in pixels from the viewport's left.
            y: And from its top.
            to_ref: The element to drop on.
            to_selector: The same, as a selector.
            to_x: Where to drop instead, in pixels from the viewport's left.
            to_y: And from its top.
            snapshot: Whether to return the accessibility tree.
        """
        source = Target(session_info["calls"], ref, selector, x, y)
        goal = Target(source.calls, to_ref, to_selector, to_x, to_y, prefix="to_")

        async def drag(tab: Tab) -> None:
            mouse = tab.page.mouse
            await goal.position(tab)  # so that a wrong one fails before the button is down
            await mouse.move(*await source.position(tab))
            await mouse.down()
            try:
                await mouse.move(*await goal.position(tab), steps=_DRAG_STEPS)
            finally:
                await mouse.up()

        return await source.calls.act(drag, snapshot)

    @tool("browser:dialog")
    async def dialog(
        self,
        accept: bool = True,
        text: str | None = None,
        snapshot: bool = True,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Answer the confirm or prompt dialog that a result reported as `dialog`.

        Args:
            accept: True for OK, false for Cancel.
            text: The answer to a prompt.
            snapshot: Whether to return the accessibility tree.
        """
        calls: Calls = session_info["calls"]
        await calls.current()
        if not calls.window.dialogs:
            raise ToolError("No dialog is open. Alerts are closed as they appear.")
        await calls.answer_dialog(accept, text)
        return await calls.report(snapshot, settle=True)


async def _check_format(field: Locator, text: str, patience: float) -> None:
    kind = await field.evaluate(REFUSING_TYPE, text.strip(), timeout=patience)
    if example := _FORMATS.get(str(kind)):
        raise InvalidParams(f"A {kind} field takes a value like {example}, however it shows it.")
