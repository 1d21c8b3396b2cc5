"""Refs that never come to mean another element.

Playwright numbers elements anew in each tab and in each document of an iframe, so an old ref could
hit a stranger. Here each document that a session sees gets a prefix of its own.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from sandbox.server.backends import InvalidParams, ToolError
from sandbox.server.backends.resources.browser.tab import Tab

if TYPE_CHECKING:
    from playwright.async_api import Locator

_MARK = re.compile(r"\[ref=(f\d+|)(e\d+)\]")
_REF = re.compile(r"(f\d+|)(e\d+)")
_MAX_DOCUMENTS = 2000


@dataclass(frozen=True)
class Moment:
    """Which documents a tab had when a snapshot began."""

    tab: int
    documents: int
    frame_documents: int

    @classmethod
    def of(cls, tab: Tab) -> Moment:
        return cls(tab.id, tab.documents, tab.frame_documents)


@dataclass(frozen=True)
class _Document:
    tab: int
    documents: int
    #: None for the tab's own document.
    frame_documents: int | None
    playwright_prefix: str


class Refs:
    def __init__(self) -> None:
        self._prefixes: dict[_Document, str] = {}
        self._documents: dict[str, _Document] = {}
        self._numbers = count()

    def rename(self, snapshot: str, moment: Moment) -> str:
        """Replace Playwright's refs in a snapshot with the session's."""
        prefixes: dict[str, str] = {}

        def replace(mark: re.Match[str]) -> str:
            if mark[1] not in prefixes:
                age = moment.frame_documents if prefixes else None  # the page's own come first
                prefixes[mark[1]] = self._prefix(
                    _Document(moment.tab, moment.documents, age, mark[1])
                )
            return f"[ref={prefixes[mark[1]]}{mark[2]}]"

        return _MARK.sub(replace, snapshot)

    async def locate(self, ref: str, tab: Tab) -> Locator:
        if not (parts := _REF.fullmatch(ref)):
            raise InvalidParams(f"{ref!r} is no ref. A snapshot's [ref=e12] is passed as 'e12'.")
        document = self._documents.get(parts[1])
        if document and document.tab != tab.id:
            raise ToolError(
                f"Stale ref: {ref} is from tab {document.tab}, and tab {tab.id} is active. "
                "Call browser:switch_tab, or take a new browser:snapshot."
            )
        if document and document.documents == tab.documents:
            locator = tab.page.get_by_ref(document.playwright_prefix + parts[2])
            if await _is_there(locator, document, tab):
                return locator
        raise ToolError(
            f"Stale ref: {ref} is not on the page, or has changed. Take a new browser:snapshot."
        )

    def _prefix(self, document: _Document) -> str:
        if document not in self._prefixes:
            if len(self._prefixes) >= _MAX_DOCUMENTS:
                del self._documents[self._prefixes.pop(next(iter(self._prefixes)))]
            prefix = f"f{number}" if (number := next(self._numbers)) else ""
            self._prefixes[document], self._documents[prefix] = prefix, document
        return self._prefixes[document]


async def _is_there(locator: Locator, document: _Document, tab: Tab) -> bool:
    from playwright.async_api import Error

    try:
        if not await locator.count():
            return False
    except Error as error:
        if "Invalid frame" in error.message:  # its iframe has gone
            return False
        raise
    if document.frame_documents in (None, tab.frame_documents):
        return True
    element = await locator.element_handle()
    frame = await element.owner_frame()
    await element.dispose()
    return frame is not None and tab.frame_ages.get(frame, 0) <= (document.frame_documents or 0)
