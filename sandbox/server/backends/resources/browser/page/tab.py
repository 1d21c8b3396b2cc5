"""A tab: one page, with its title, loading state and last snapshot."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio

from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.log_throttle import throttle_workers
from sandbox.server.backends.resources.browser.page.scripts import TITLE_AFTER_TASKS, TWO_FRAMES

MAX_TITLE_CHARS = 1000
#: Seconds that a page has to answer before its script is taken to be stuck.
_STUCK_AFTER = 1
_PAINT_TIMEOUT = 0.25


class Tab:
    """Playwright's page, with a DevTools session for what Playwright doesn't tell or do."""

    def __init__(self, page: pw.Page, devtools: pw.CDPSession, main_frame_id: str) -> None:
        self.page = page
        self.devtools = devtools
        self.main_frame_id = main_frame_id
        self.id = 0  # given by the session
        self.opener: Tab | None = None
        self.title = ""
        self.status: int | None = None
        self.loading = False
        self.file_chooser: pw.FileChooser | None = None
        #: The last snapshot and Markdown, so that their later parts fit their first.
        self.snapshot: str | None = None
        self.markdown: str | None = None
        #: How many documents the tab has had.
        self.documents = 0
        #: Whether its new documents get the snapshot's script as they start.
        self.installs_script = False
        #: The id of that script's world in the main document, while that is sure to stay.
        self.world: int | None = None
        #: The sessions of iframes that are in other processes, by frame id.
        self.iframe_devtools: dict[str, pw.CDPSession] = {}

        self.on("Page.frameNavigated", self._count_document)
        self.on("Page.frameStartedLoading", lambda event: self._set_loading(event, True))
        self.on("Page.frameStoppedLoading", lambda event: self._set_loading(event, False))

    @classmethod
    async def attach(cls, page: pw.Page) -> Tab:
        devtools = await page.context.new_cdp_session(page)
        target = await devtools.send("Target.getTargetInfo")
        tab = cls(page, devtools, target["targetInfo"]["targetId"])
        await devtools.send("Page.enable", {"enableFileChooserOpenedEvent": True})
        await throttle_workers(devtools)
        return tab

    def on(self, event: str, listener: Callable[[dict[str, Any]], None]) -> None:
        self.devtools.on(event, listener)

    async def evaluate(self, expression: str) -> object:
        """Run a script of ours in the page. The result is None if it or the document fails."""
        with suppress(pw.Error):
            answer = await self.devtools.send(
                "Runtime.evaluate", {"expression": expression, "awaitPromise": True}
            )
            return answer["result"].get("value")
        return None

    async def wait_for_paint(self) -> None:
        with anyio.move_on_after(_PAINT_TIMEOUT):
            await self.evaluate(TWO_FRAMES)

    async def read_title(self, settle_timeout: float = 0) -> None:
        """Read the title from the page. By then it has sent the events of the last input.

        Args:
            settle_timeout: Seconds to wait first for the timers and transitions that it started.
        """
        script = TITLE_AFTER_TASKS % (settle_timeout * 1000)
        if isinstance(title := await self.evaluate(script), str):
            self.title = clean(title, MAX_TITLE_CHARS)
        else:
            await self.look_up_title()

    async def look_up_title(self) -> None:
        """Read the title from the browser's history, which works while the page is blocked."""
        with suppress(pw.Error):  # it is closing, or between two documents
            history = await self.devtools.send("Page.getNavigationHistory")
            entry = history["entries"][history["currentIndex"]]
            self.title = clean(entry["title"], MAX_TITLE_CHARS)

    async def interrupt(self) -> None:
        """Stop the page's load, and its script if that is stuck, so that the next step can work."""
        if self.loading:
            await self._try_command("Page.stopLoading")
        if not await self._is_responsive():
            await self._try_command("Runtime.terminateExecution")

    async def _try_command(self, command: str) -> None:
        with anyio.move_on_after(_STUCK_AFTER), suppress(pw.Error):
            await self.devtools.send(command)

    async def _is_responsive(self) -> bool:
        with anyio.move_on_after(_STUCK_AFTER):
            await self.evaluate("0")
            return True
        return False

    def _set_loading(self, event: dict[str, Any], loading: bool) -> None:
        if event["frameId"] == self.main_frame_id:
            self.loading = loading
            if loading:
                self.world = None

    def _count_document(self, event: dict[str, Any]) -> None:
        if event["frame"]["id"] == self.main_frame_id:
            self.documents += 1
            self.title = ""
            self.snapshot = self.markdown = self.file_chooser = self.world = None
            if not event["frame"]["url"].startswith("http"):
                self.status = None


def clean(text: str, limit: int | None = None) -> str:
    """A page's text, cut to `limit`, without the lone surrogates that no frame can carry."""
    return text[:limit].encode(errors="replace").decode()
