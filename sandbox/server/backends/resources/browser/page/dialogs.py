"""Open dialogs (confirm, prompt), which block their page until they are answered."""

from __future__ import annotations

from contextlib import suppress

from sandbox.server.backends import ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.tab import clean
from sandbox.server.backends.resources.browser.types import MAX_MESSAGE_CHARS, OpenDialog


class DialogOpen(ToolError):
    """A call can't run, as a dialog blocks the page."""

    def __init__(self, dialog: OpenDialog) -> None:
        super().__init__(
            f"The page is waiting on a {dialog.kind} dialog: {dialog.message[:200]!r}. "
            "Answer it with browser:dialog."
        )


class Dialogs:
    """A session's open dialogs."""

    def __init__(self) -> None:
        #: Oldest first.
        self.waiting: list[pw.Dialog] = []

    def first(self) -> OpenDialog | None:
        if not self.waiting:
            return None
        dialog = self.waiting[0]
        message, default = dialog.message, dialog.default_value
        return OpenDialog(
            dialog.type, clean(message, MAX_MESSAGE_CHARS), clean(default, MAX_MESSAGE_CHARS)
        )

    def require_none(self) -> None:
        if dialog := self.first():
            raise DialogOpen(dialog)

    async def answer(self, accept: bool, text: str | None = None) -> None:
        dialog = self.waiting.pop(0)
        with suppress(pw.Error):  # its page has moved on
            if accept:
                await dialog.accept(dialog.default_value if text is None else text)
            else:
                await dialog.dismiss()

    def forget(self, page: pw.Page) -> None:
        self.waiting = [dialog for dialog in self.waiting if dialog.page is not page]
