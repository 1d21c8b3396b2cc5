"""Refs: the names, such as `e12`, that snapshots give elements. One is never used for another.

Each document that a session sees gets a prefix of its own, and alone knows the refs that have it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from sandbox.server.backends import InvalidParams, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.direct import DirectElement
from sandbox.server.backends.resources.browser.page.tab import Tab

_REF = re.compile(r"(f\d+|)e\d+")
_MAX_DOCUMENTS = 2000


@dataclass(frozen=True)
class FramePath:
    """Where a document is: in a tab, within the iframes that have these refs, outermost first."""

    tab: int
    iframes: tuple[str, ...] = ()


class Refs:
    """The prefixes of a session's refs, and the document that each belongs to.

    Args:
        issued: How many prefixes the session had before a checkpoint. They stay stale.
    """

    def __init__(self, issued: int = 0) -> None:
        self.issued = issued
        self._paths: dict[str, FramePath] = {}
        self._unused: list[str] = []

    def offer(self) -> str:
        """A prefix for a document that may need one."""
        if self._unused:
            return self._unused.pop()
        self.issued += 1
        return f"f{self.issued - 1}" if self.issued > 1 else ""

    def record(self, offered: str, prefix: str | None, path: FramePath) -> None:
        """Note the prefix that a document has, after it was offered one."""
        if prefix != offered:
            self._unused.append(offered)
        if prefix is not None:
            self._paths.pop(prefix, None)  # so that those seen longest ago come first
            self._paths[prefix] = path
            if len(self._paths) > _MAX_DOCUMENTS:
                del self._paths[next(iter(self._paths))]

    async def locate(self, ref: str, tab: Tab) -> pw.Locator:
        if not (parts := _REF.fullmatch(ref)):
            raise InvalidParams(f"{ref!r} is no ref. A snapshot's [ref=e12] is passed as 'e12'.")
        path = self._paths.get(parts[1])
        if path and path.tab != tab.id:
            raise ToolError(
                f"Stale ref: {ref} is from tab {path.tab}, and tab {tab.id} is active. "
                "Call browser:switch_tab, or take a new browser:snapshot."
            )
        # Its name is checked only here, as the action itself may rename it between two steps.
        if path and (
            (not path.iframes and await DirectElement(tab, ref).exists())
            or await follow(tab.page, *path.iframes, f"{ref} unchanged").count()
        ):
            return follow(tab.page, *path.iframes, ref)
        raise ToolError(
            f"Stale ref: {ref} is not on the page, or has changed. Take a new browser:snapshot."
        )


def follow(page: pw.Page, first: str, *inner: str) -> pw.Locator:
    """The element with the last of some refs, in the iframes that have the others."""
    locator = page.locator(f"ref={first}")
    for ref in inner:
        locator = locator.content_frame.locator(f"ref={ref}")
    return locator
