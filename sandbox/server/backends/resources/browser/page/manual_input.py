"""A person's mouse, keys and answers. Each is passed on at once, and waits for nothing."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated, Literal

import anyio
import msgspec
from msgspec import Meta, Struct

from sandbox.server.backends import Box, InvalidParams, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.network import uploads
from sandbox.server.backends.resources.browser.network.urls import complete
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.errors import Cause, network_error
from sandbox.server.backends.resources.browser.page.keys import holding, keys_of, modifiers_of
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.types import Pixels

Chord = Annotated[str, Meta(max_length=64)]
Text = Annotated[str, Meta(max_length=1_000_000)]

#: Longer text is pasted, as each key takes a few milliseconds.
_MAX_KEYSTROKES = 200
_PICKER_TIMEOUT = 1

_FOCUSED = """() => {
  let element = document.activeElement;
  while (element?.shadowRoot?.activeElement) element = element.shadowRoot.activeElement;
  return element;
}"""
#: A `Picker`, or null for any other element. `:is` lets a Chromium that lacks `:open` parse it.
_DESCRIBE_PICKER = """field => {
  const types = ["select-one", "date", "time", "datetime-local", "month", "week", "color"];
  if (!types.includes(field.type) || field.readOnly || (field.options && field.size > 1))
    return null;
  const options = [...field.options ?? []].slice(0, 2000).map(option => ({
    label: option.label.slice(0, 100).toWellFormed(),
    disabled: option.hidden || option.matches(":disabled"),
  }));
  const value = String(field.selectedIndex ?? field.value);
  return {type: field.type, value, options, open: field.matches(":is(:open)")};
}"""
#: The prototype's setter gets past React, which would otherwise ignore the events.
_PICK = """(field, value) => {
  if (field.options) field.selectedIndex = Number(value);
  else Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value").set.call(field, value);
  field.dispatchEvent(new Event("input", {bubbles: true, composed: true}));
  field.dispatchEvent(new Event("change", {bubbles: true}));
}"""


class Option(Struct):
    label: str
    disabled: bool


class Picker(Struct):
    """A focused field whose popup, such as a list or a calendar, is in no picture of the page."""

    type: Literal["select-one", "date", "time", "datetime-local", "month", "week", "color"]
    #: For a list, the index of the chosen option.
    value: str
    options: list[Option]
    #: Whether this input opened the popup.
    open: bool


class Input(Struct, tag=str.lower, forbid_unknown_fields=True):
    """One thing that a person does. Its `type` is its class's name, in lower case."""

    async def apply(self, actions: Actions, box: Box) -> None:
        await actions.run(self.apply_to)

    async def apply_to(self, tab: Tab) -> None:
        raise NotImplementedError


class Move(Input):
    x: Pixels
    y: Pixels

    async def apply_to(self, tab: Tab) -> None:
        await tab.page.mouse.move(self.x, self.y)


class Button(Input):
    down: bool
    button: Literal["left", "middle", "right"] = "left"
    #: 2 for the second click of a double click.
    count: Annotated[int, Meta(ge=1, le=3)] = 1
    hold: Chord = ""

    async def apply_to(self, tab: Tab) -> None:
        send = tab.page.mouse.down if self.down else tab.page.mouse.up
        async with holding(tab.page.keyboard, modifiers_of(self.hold)):
            await send(button=self.button, click_count=self.count)


class Wheel(Input):
    delta_x: Pixels = 0
    delta_y: Pixels = 0

    async def apply_to(self, tab: Tab) -> None:
        await tab.page.mouse.wheel(self.delta_x, self.delta_y)


class Key(Input):
    key: Annotated[str, Meta(min_length=1, max_length=64)]

    async def apply_to(self, tab: Tab) -> None:
        *held, last = keys_of(self.key)
        async with holding(tab.page.keyboard, held):
            await tab.page.keyboard.press(last)


class Type(Input):
    text: Text

    async def apply_to(self, tab: Tab) -> None:
        keyboard = tab.page.keyboard
        send = keyboard.insert_text if len(self.text) > _MAX_KEYSTROKES else keyboard.type
        await send(self.text)


class Pick(Input):
    """Give the focused `Picker` a value."""

    value: Annotated[str, Meta(max_length=100)]

    async def apply_to(self, tab: Tab) -> None:
        if await _on_focused(tab.page.main_frame, _DESCRIBE_PICKER) is None:
            raise ToolError("That field no longer has the focus. Click it again.")
        await _on_focused(tab.page.main_frame, _PICK, self.value)


class SentFile(Struct):
    name: str
    mime: str
    data: bytes


class Choose(Input):
    """Answer the file chooser with files of the box, or files sent along. With none, cancel it."""

    paths: Annotated[list[str], Meta(max_length=100)] = []
    files: Annotated[list[SentFile], Meta(max_length=100)] = []

    async def apply(self, actions: Actions, box: Box) -> None:
        files = await uploads.read_files(box, self.paths)
        files += (uploads.File(file.name, file.mime, file.data) for file in self.files)

        async def choose(tab: Tab) -> None:
            if not (chooser := tab.file_chooser):
                raise InvalidParams("No file chooser is open.")
            if files:
                await uploads.choose_files(chooser.element, files)
            tab.file_chooser = None

        await actions.run(choose)


class Answer(Input):
    """Answer the open dialog, unless the agent has just done so."""

    accept: bool
    text: Text | None = None

    async def apply(self, actions: Actions, box: Box) -> None:
        if actions.window.dialogs.waiting:
            await actions.window.dialogs.answer(self.accept, self.text)


class Navigate(Input):
    url: Annotated[Text, Meta(min_length=1)]

    async def apply(self, actions: Actions, box: Box) -> None:
        window, url = actions.window, complete(self.url)
        address = await window.site.publish(url) if url.lower().startswith("file:") else url

        async def go(tab: Tab) -> None:
            try:
                await tab.page.goto(address, wait_until="commit")
            except pw.Error as error:
                if Cause.DOWNLOAD_STARTED.matches(error) or Cause.REDIRECTED_BY_PAGE.matches(error):
                    return
                if not (code := network_error(error)):
                    raise
                failure = ToolError(f"Could not open {url}: {code}.")
                raise window.router.refusal(window.last_requested) or failure from None

        await actions.dismiss_dialog()
        await actions.run(go)


class Go(Input):
    where: Literal["back", "forward", "reload"]

    async def apply_to(self, tab: Tab) -> None:
        page = tab.page
        moves = {"back": page.go_back, "forward": page.go_forward, "reload": page.reload}
        await moves[self.where](wait_until="commit")


class Switch(Input):
    """Make a tab the active one. With no `tab`, open a new one."""

    tab: int | None = None

    async def apply(self, actions: Actions, box: Box) -> None:
        window = actions.window
        if self.tab is None:
            await actions.run(lambda _: window.new_tab())
        elif self.tab in window.tabs:
            window.dialogs.require_none()
            window.activate(window.tabs[self.tab])


class Close(Input):
    tab: int

    async def apply(self, actions: Actions, box: Box) -> None:
        if tab := actions.window.tabs.get(self.tab):
            with suppress(pw.Error):  # it has gone already
                await tab.page.close()


AnyInput = (
    Move | Button | Wheel | Key | Type | Pick | Choose | Answer | Navigate | Go | Switch | Close
)


async def find_picker(tab: Tab) -> Picker | None:
    """Describe the focused field, and close its popup, which would take keys unseen."""
    # The page may be busy, between two documents, or lying.
    with anyio.move_on_after(_PICKER_TIMEOUT), suppress(pw.Error, ValueError, msgspec.DecodeError):
        picker = msgspec.convert(await _on_focused(tab.page.main_frame, _DESCRIBE_PICKER), Picker)
        if picker.open:
            await tab.page.keyboard.press("Escape")
        return picker
    return None


async def _on_focused(frame: pw.Frame, script: str, argument: object = None) -> object:
    """Run a script on the focused element, in whichever iframe it is."""
    handle = await frame.evaluate_handle(_FOCUSED)
    try:
        if (element := handle.as_element()) is None:
            return None
        if frame.child_frames and (inner := await element.content_frame()):
            return await _on_focused(inner, script, argument)
        return await element.evaluate(script, argument)
    finally:
        await handle.dispose()
