"""The tools with which a person takes over: they run beside the agent's, and use up no events."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated, Any

import anyio
from msgspec import UNSET, Meta, Struct, UnsetType

from sandbox.server.backends import Box, Emit, ToolError, tool
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.dialogs import DialogOpen
from sandbox.server.backends.resources.browser.page.manual_input import (
    AnyInput,
    Move,
    Picker,
    Wheel,
    find_picker,
)
from sandbox.server.backends.resources.browser.page.tab import clean
from sandbox.server.backends.resources.browser.types import MAX_MESSAGE_CHARS, OpenDialog, TabInfo

#: Seconds. Nothing announces a new title or address.
_POLL_INTERVAL = 0.3


class InputResult(Struct):
    #: Absent if the mouse only moved or scrolled.
    picker: Picker | UnsetType | None = UNSET


class Chooser(Struct):
    multiple: bool


class WindowState(Struct):
    """What a browser shows around its page."""

    tabs: list[TabInfo]
    dialog: OpenDialog | None
    file_chooser: Chooser | None


class TakeoverTools:
    @tool("browser:input", concurrent=True, secret_input=True, for_models=False)
    async def input(
        self,
        inputs: Annotated[list[AnyInput], Meta(max_length=1000)],
        *,
        session_info: dict[str, Any],
        box: Box,
    ) -> InputResult:
        """Pass on a person's mouse, keys and answers, without waiting for the page or other calls.

        `picker` describes the focused list, date or colour field, whose popup no picture shows.

        Args:
            inputs: What to do, in order. While a dialog is open, the page takes none of them.
        """
        actions: Actions = session_info["actions"]
        for each in inputs:
            tab = await actions.current()
            try:
                with suppress(DialogOpen):
                    await each.apply(actions, box)
            except ToolError:
                if not tab.page.is_closed():  # as a popup does when its button is clicked
                    raise
        if actions.window.dialogs.waiting or all(isinstance(i, Move | Wheel) for i in inputs):
            return InputResult()
        return InputResult(await find_picker(await actions.current()))

    @tool("browser:watch_window", concurrent=True, read_only=True, endless=True, viewable=True)
    async def watch_window(self, *, session_info: dict[str, Any], emit: Emit) -> None:
        """Stream what browser:watch's pictures leave out, until cancelled.

        `window` has the `tabs`, the open `dialog` and the `file_chooser`: at once, and when they
        change. `alert` has the `message` of each alert, as those are closed when they appear.
        """
        actions: Actions = session_info["actions"]
        window, sent = actions.window, None
        alerts: list[str] = []

        def note(dialog: pw.Dialog) -> None:
            if dialog.type == "alert":
                alerts[:] = [*alerts[-9:], clean(dialog.message, MAX_MESSAGE_CHARS)]

        while True:
            await actions.current()
            context = window.browser.context  # a crash replaces it
            context.on("dialog", note)
            try:
                while window.browser.is_open and window.browser.context is context:
                    if (state := await _describe(actions)) != sent:
                        await emit("window", sent := state)
                    while alerts:
                        await emit("alert", {"message": alerts.pop(0)})
                    with anyio.move_on_after(_POLL_INTERVAL):
                        await window.changed.wait()
            finally:
                context.remove_listener("dialog", note)
            await anyio.sleep(_POLL_INTERVAL)


async def _describe(actions: Actions) -> WindowState:
    window, active = actions.window, await actions.current()
    with anyio.move_on_after(_POLL_INTERVAL):
        await active.look_up_title()
    tabs = [
        TabInfo(
            tab.id,
            clean(window.site.display_url(tab.page.url), MAX_MESSAGE_CHARS),
            tab.title,
            tab is window.active,
        )
        for tab in window.tabs.values()
    ]
    chooser = active.file_chooser
    return WindowState(
        tabs, window.dialogs.first(), Chooser(chooser.is_multiple()) if chooser else None
    )
