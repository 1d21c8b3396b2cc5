"""Puts values into fields of every kind: text, code editors, lists and checkboxes."""

from __future__ import annotations

from sandbox.server.backends import InvalidParams, TimedOut, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.direct import DirectElement
from sandbox.server.backends.resources.browser.page.errors import Cause
from sandbox.server.backends.resources.browser.page.scripts import (
    FOCUS,
    OPTION_LABELS,
    PASTE,
    REFUSES_FOCUS,
    REFUSING_TYPE,
)
from sandbox.server.backends.resources.browser.page.tab import clean
from sandbox.server.backends.resources.browser.page.targets import click_when_ready
from sandbox.server.backends.resources.browser.types import MAX_MESSAGE_CHARS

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
_LIST = "xpath=self::*[self::select or @role='listbox' or @role='combobox' and not(self::input)]"
_SCRIPTED_LIST = "xpath=self::*[not(self::select) and (@role or @aria-haspopup)]"
#: A click would take it out of the choice.
_ALREADY_CHOSEN = "xpath=self::*[@aria-selected='true'][ancestor::*[@aria-multiselectable='true']]"


async def set_value(
    field: pw.Locator, direct: DirectElement, value: str | bool | list[str], timeout_ms: float
) -> None:
    if isinstance(value, bool):
        await _set_checked(field, direct, value, timeout_ms)
        return
    if isinstance(value, str) and await direct.replace_text(value):
        return
    await field.wait_for(state="attached", timeout=timeout_ms)
    if isinstance(value, list) or await field.locator(_LIST).count():
        await choose(field, value, timeout_ms)
    else:
        await replace_text(field, value, timeout_ms)


async def replace_text(field: pw.Locator, text: str, timeout_ms: float) -> None:
    if await (editor := field.locator("editor=input")).count():
        if await editor.evaluate(FOCUS, timeout=timeout_ms) != "it":
            raise ToolError("The editor can't take the focus. It may be read-only or hidden.")
        await field.page.keyboard.press("ControlOrMeta+a")
        await (_paste(editor, text, timeout_ms) if text else field.page.keyboard.press("Delete"))
        return
    if text.strip() and await field.locator(_FORMATTED_FIELD).count():
        kind = await field.evaluate(REFUSING_TYPE, text.strip(), timeout=timeout_ms)
        if example := _FORMATS.get(str(kind)):
            raise InvalidParams(
                f"A {kind} field takes a value like {example}, however it shows it."
            )
    # Playwright would send the text to whatever has the focus.
    if await field.evaluate(REFUSES_FOCUS, timeout=timeout_ms):
        raise ToolError(
            "It can't take or keep the focus, so the text would go to another element. "
            "Close what is over it, or type with no ref or selector."
        )
    await field.fill(text, timeout=timeout_ms)


async def focus(element: pw.Locator, timeout_ms: float) -> None:
    """Have keys go to an element, or to the page if it takes none, but never to another control."""
    holder = await element.evaluate(FOCUS, timeout=timeout_ms)
    if holder != "it" and await (editor := element.locator("editor=input")).count():
        holder = await editor.evaluate(FOCUS, timeout=timeout_ms)
    if holder == "another":
        raise ToolError(
            "It can't take the focus, so the key would go to another element. "
            "Click it, or press the key with no ref or selector."
        )


async def type_at_focus(page: pw.Page, text: str, timeout_ms: float) -> None:
    if len(text) > 1 and await (editor := page.locator("editor=focused")).count():
        await _paste(editor, text, timeout_ms)
    elif len(text) > _MAX_KEYSTROKES:
        await page.keyboard.insert_text(text)
    else:
        await page.keyboard.type(text.replace("\r\n", "\n"))


async def choose(field: pw.Locator, values: str | list[str], timeout_ms: float) -> None:
    """Choose options of a `<select>`, or of a list that a script draws."""
    if await field.locator(_SCRIPTED_LIST).count():
        return await _choose_by_clicks(field, values, timeout_ms)
    try:
        await field.select_option(values, timeout=timeout_ms)
    except pw.TimeoutError as error:
        if not Cause.NO_SUCH_OPTION.matches(error):
            raise
        raise _no_such_option(await field.evaluate(OPTION_LABELS, timeout=timeout_ms)) from None
    return None


async def _choose_by_clicks(field: pw.Locator, values: str | list[str], timeout_ms: float) -> None:
    is_open = await field.get_attribute("role") == "listbox"
    scope = field if is_open else field.locator("xpath=/ancestor::html")
    if not is_open and await field.get_attribute("aria-expanded") != "true":
        await click_when_ready(field, timeout_ms)
    # Those of a `<select>` elsewhere on the page have the role too, though not as an attribute.
    options = scope.locator("[role=option]:visible")
    for value in [values] if isinstance(values, str) else values:
        option = scope.get_by_role("option", name=value, exact=True).locator("xpath=self::*[@role]")
        try:
            await option.wait_for(timeout=timeout_ms)
        except pw.TimeoutError:
            raise _no_such_option(await options.all_inner_texts()) from None
        if not await option.locator(_ALREADY_CHOSEN).count():
            await click_when_ready(option, timeout_ms)


def _no_such_option(labels: object) -> TimedOut:
    return TimedOut(f"The list has no such option. It has {clean(str(labels), MAX_MESSAGE_CHARS)}")


async def _set_checked(
    field: pw.Locator, direct: DirectElement, checked: bool, timeout_ms: float
) -> None:
    was_checked = await direct.is_ticked()
    if was_checked is None:
        was_checked = await field.is_checked(timeout=timeout_ms)
    if was_checked == checked:
        return
    if not await direct.click():
        await click_when_ready(field, timeout_ms)
    if await direct.is_ticked() == checked or not await field.count():
        return
    if await field.is_checked(timeout=timeout_ms) != checked:
        raise ToolError("A click did not change it. To clear a radio button, choose another.")


async def _paste(editor: pw.Locator, text: str, timeout_ms: float) -> None:
    """An editor indents what is typed and closes its brackets, but takes a paste as it is."""
    if not await editor.evaluate(PASTE, text, timeout=timeout_ms):
        await editor.page.keyboard.insert_text(text)
