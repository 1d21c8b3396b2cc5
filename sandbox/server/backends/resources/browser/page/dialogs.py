"""The questions that pages are waiting to have answered."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox.server.backends import ToolError
from sandbox.server.backends.resources.browser.page.tab import clean
from sandbox.server.backends.resources.browser.types import MAX_MESSAGE_CHARS, OpenDialog

if TYPE_CHECKING:
    from playwright.async_api import Dialog, Page


class DialogOpen(ToolError):
    def __init__(self, dialog: OpenDialog) -> None:
        super().__init__(
            f"The page is waiting on a {dialog.kind} dialog: {dialog.message[:200]!r}. "
            "Answer it with browser:dialog."
        )


class Dialogs:
    def __init__(self) -> None:
        #: Oldest first.
        self.waiting: list[Dialog] = []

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
        from playwright.async_api import Error

        dialog = self.waiting.pop(0)
        with suppress(Error):  # its page has moved on
            if accept:
                await dialog.accept(dialog.default_value if text is None else text)
            else:
                await dialog.dismiss()

    def forget(self, page: Page) -> None:
        self.waiting = [dialog for dialog in self.waiting if dialog.page is not page]
