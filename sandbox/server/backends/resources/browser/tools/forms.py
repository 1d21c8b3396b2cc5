"""The tools that type text, press keys, choose from lists and answer dialogs."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta

from sandbox.server.backends import ToolError, tool
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.errors import Cause, explain
from sandbox.server.backends.resources.browser.page.fields import (
    choose,
    focus,
    replace_text,
    set_value,
    type_at_focus,
)
from sandbox.server.backends.resources.browser.page.keys import holding, keys_of
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.page.targets import ActionTarget
from sandbox.server.backends.resources.browser.types import (
    Field,
    PageState,
    Ref,
    Selector,
)

_SCROLLING_KEYS = ("PageDown", "PageUp", "Home", "End", "Space", "ArrowDown", "ArrowUp")


class FormTools:
    @tool("browser:type", secret_input=True)
    async def type_text(
        self,
        text: Annotated[str, Meta(max_length=1_000_000)],
        ref: Ref | None = None,
        selector: Selector | None = None,
        submit: bool = False,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Replace a field's text. With no ref or selector, type key by key where the focus is.

        Some suggestion lists need that: click the field first.

        Args:
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            submit: Press Enter afterwards.
            snapshot: True for the whole tree, false for none.
        """
        target = ActionTarget(session_info["actions"], ref, selector)

        async def type_text(tab: Tab) -> None:
            if not (ref or selector):
                await type_at_focus(tab.page, text, target.timeout_ms)
            elif not await target.direct(tab).replace_text(text):
                await replace_text(await target.require_element(tab), text, target.timeout_ms)
            if submit:
                await tab.page.keyboard.press("Enter")

        return await target.actions.act(type_text, snapshot)

    @tool("browser:fill", secret_input=True)
    async def fill(
        self,
        fields: Annotated[list[Field], Meta(min_length=1, max_length=100)],
        submit: bool = False,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Set several fields, in order: to text, an option's label, or true or false for a tick.

        Args:
            submit: Press Enter afterwards.
            snapshot: True for the whole tree, false for none.
        """
        actions: Actions = session_info["actions"]
        targets = [ActionTarget(actions, field.ref, field.selector) for field in fields]

        async def fill(tab: Tab) -> None:
            # All are found first: a stale ref then changes nothing, and a value may rename a field.
            elements = [await target.require_element(tab) for target in targets]
            steps = zip(fields, targets, elements, strict=True)
            for number, (field, target, element) in enumerate(steps, 1):
                try:
                    direct = target.direct(tab, may_have_changed=True)
                    await set_value(element, direct, field.value, target.timeout_ms)
                except (pw.Error, ToolError) as error:
                    cause = explain(error) if isinstance(error, pw.Error) else error
                    message = f"Field {number} and any after it were not set. {cause}"
                    raise type(cause)(message) from None
            if submit:
                await elements[-1].press("Enter", timeout=targets[0].timeout_ms)

        return await actions.act(fill, snapshot)

    @tool("browser:press", secret_input=True)
    async def press(
        self,
        key: Annotated[str, Meta(min_length=1, max_length=64)],
        ref: Ref | None = None,
        selector: Selector | None = None,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Press a key or several together, on an element or where the focus is.

        Args:
            key: Such as `Enter`, `ArrowDown`, `a` or `Control+Shift+K`.
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            snapshot: True for the whole tree, false for none.
        """
        target = ActionTarget(session_info["actions"], ref, selector)
        *held, last = keys_of(key)

        async def press(tab: Tab) -> None:
            if element := await target.element(tab):
                await focus(element, target.timeout_ms)
            try:
                async with holding(tab.page.keyboard, held):
                    await tab.page.keyboard.press(last)
            except pw.Error as error:
                if not Cause.UNKNOWN_KEY.matches(error) or len(key) > 1:
                    raise
                await tab.page.keyboard.insert_text(key)  # a letter that the US layout lacks

        return await target.actions.act(press, snapshot, scrolls=last in _SCROLLING_KEYS)

    @tool("browser:select")
    async def select(
        self,
        values: Annotated[list[str], Meta(max_length=1000)] | str,
        ref: Ref | None = None,
        selector: Selector | None = None,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Choose from a drop-down list.

        Args:
            values: The label or value of the option, or of several.
            ref: An element's ref in the last tree, such as `e12`.
            selector: A CSS or Playwright selector, in place of `ref`.
            snapshot: True for the whole tree, false for none.
        """
        target = ActionTarget(session_info["actions"], ref, selector)

        async def select(tab: Tab) -> None:
            await choose(await target.require_element(tab), values, target.timeout_ms)

        return await target.actions.act(select, snapshot)

    @tool("browser:dialog", secret_input=True)
    async def dialog(
        self,
        accept: bool = True,
        text: str | None = None,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Answer the confirm or prompt dialog that a result reported as `dialog`.

        Args:
            accept: True for OK, false for Cancel.
            text: The answer to a prompt.
            snapshot: True for the whole tree, false for none.
        """
        actions: Actions = session_info["actions"]
        await actions.current()
        if not actions.window.dialogs.waiting:
            raise ToolError("No dialog is open. Alerts are closed as they appear.")
        actions.window.settler.forget()
        await actions.window.dialogs.answer(accept, text)
        return await actions.report(snapshot, settle=True)
