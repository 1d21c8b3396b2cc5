"""The tools that type text, press keys, choose from lists and answer dialogs."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta

from sandbox.server.backends import InvalidParams, TimedOut, ToolError, tool
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.errors import Cause
from sandbox.server.backends.resources.browser.page.keys import holding, keys_of
from sandbox.server.backends.resources.browser.page.scripts import OPTION_LABELS, REFUSING_TYPE
from sandbox.server.backends.resources.browser.page.tab import Tab, clean
from sandbox.server.backends.resources.browser.page.targets import ActionTarget
from sandbox.server.backends.resources.browser.types import (
    MAX_MESSAGE_CHARS,
    PageState,
    Ref,
    Selector,
)

#: Longer text is pasted, as each key takes a few milliseconds.
_MAX_KEYSTROKES = 200
#: Input types that silently drop a value in any other format, each with an example.
_FORMATS = {
    "date": "2030-12-31",
    "time": "23:59",
    "datetime-local": "2030-12-31T23:59",
    "month": "2030-12",
    "week": "2030-W52",
}
_FORMATTED_FIELD = "xpath=self::input[{}]".format(" or ".join(f"@type='{t}'" for t in _FORMATS))


class FormTools:
    @tool("browser:type", secret_input=True)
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

        Some suggestion lists need that: click the field first.

        Args:
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            submit: Press Enter afterwards.
            snapshot: False leaves the tree out of the result.
        """
        target = ActionTarget(session_info["actions"], ref, selector)

        async def type_text(tab: Tab) -> None:
            keyboard = tab.page.keyboard
            if element := await target.element(tab):
                if text.strip() and await element.locator(_FORMATTED_FIELD).count():
                    await _check_format(element, text, target.timeout_ms)
                await element.fill(text, timeout=target.timeout_ms)
            elif len(text) > _MAX_KEYSTROKES:
                await keyboard.insert_text(text)
            else:
                await keyboard.type(text.replace("\r\n", "\n"))
            if submit:
                await keyboard.press("Enter")

        return await target.actions.act(type_text, snapshot)

    @tool("browser:press", secret_input=True)
    async def press(
        self,
        key: Annotated[str, Meta(min_length=1, max_length=64)],
        ref: Ref | None = None,
        selector: Selector | None = None,
        snapshot: bool = True,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Press a key or several together, on an element or where the focus is.

        Args:
            key: Such as `Enter`, `ArrowDown`, `a` or `Control+Shift+K`.
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            snapshot: False leaves the tree out of the result.
        """
        target = ActionTarget(session_info["actions"], ref, selector)
        *held, last = keys_of(key)

        async def press(tab: Tab) -> None:
            if element := await target.element(tab):
                await element.focus(timeout=target.timeout_ms)
            try:
                async with holding(tab.page.keyboard, held):
                    await tab.page.keyboard.press(last)
            except pw.Error as error:
                if not Cause.UNKNOWN_KEY.matches(error) or len(key) > 1:
                    raise
                await tab.page.keyboard.insert_text(key)  # a letter that the US layout lacks

        return await target.actions.act(press, snapshot)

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
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            snapshot: False leaves the tree out of the result.
        """
        target = ActionTarget(session_info["actions"], ref, selector)

        async def select(tab: Tab) -> None:
            element = await target.require_element(tab)
            try:
                await element.select_option(values, timeout=target.timeout_ms)
            except pw.TimeoutError as error:
                if not Cause.NO_SUCH_OPTION.matches(error):
                    raise
                labels = await element.evaluate(OPTION_LABELS, timeout=target.timeout_ms)
                listed = clean(str(labels), MAX_MESSAGE_CHARS)
                raise TimedOut(f"The list has no such option. It has {listed}") from None

        return await target.actions.act(select, snapshot)

    @tool("browser:dialog", secret_input=True)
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
            snapshot: False leaves the tree out of the result.
        """
        actions: Actions = session_info["actions"]
        await actions.current()
        if not actions.window.dialogs.waiting:
            raise ToolError("No dialog is open. Alerts are closed as they appear.")
        actions.window.settler.forget()
        await actions.window.dialogs.answer(accept, text)
        return await actions.report(snapshot, settle=True)


async def _check_format(field: pw.Locator, text: str, timeout_ms: float) -> None:
    kind = await field.evaluate(REFUSING_TYPE, text.strip(), timeout=timeout_ms)
    if example := _FORMATS.get(str(kind)):
        raise InvalidParams(f"A {kind} field takes a value like {example}, however it shows it.")
