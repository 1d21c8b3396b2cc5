"""Follows the loads, popups, downloads, requests and timers that an action begins."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import anyio

from sandbox.concurrency.notifier import Notifier
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.tab import Tab


class Activity:
    """A set of operations in progress, each with a deadline for waiting on it."""

    def __init__(self) -> None:
        self._deadlines: dict[Hashable, float] = {}
        self._changed = Notifier()
        #: How many have ended since the last `forget`.
        self.ended = 0

    def begin(self, what: Hashable, timeout: float) -> None:
        self._deadlines[what] = anyio.current_time() + timeout

    def end(self, what: Hashable) -> None:
        if self._deadlines.pop(what, None):
            self.ended += 1
            self._changed.notify()

    def forget(self) -> None:
        self._deadlines.clear()
        self.ended = 0

    async def wait(self, deadline: float) -> bool:
        """Wait for all of them, until `give_up` at most. Return whether there were any."""
        waited = False
        while (until := min(max(self._deadlines.values(), default=0), deadline)) > (
            anyio.current_time()
        ):
            waited = True
            with anyio.CancelScope(deadline=until):
                await self._changed.wait()
        return waited


# Seconds that a result waits for each kind of thing.
LOAD_TIMEOUT = 10
_FRAME_TIMEOUT = 2
_ANNOUNCED_TIMEOUT = 2  # for a load or download to start, once the page has asked for it
_FETCH_TIMEOUT = 1
_TIMER_TIMEOUT = 1.2  # for timers and transitions, which the page itself follows


class Settler:
    """Tracks what an action has started, so that its result can wait for the page to settle."""

    def __init__(self) -> None:
        #: Loads, popups, downloads and file choosers.
        self.loads = Activity()
        self._fetches = Activity()
        self._has_downloaded = False

    def follow_context(self, context: pw.BrowserContext) -> None:
        context.on("request", self._on_request)
        context.on("requestfinished", lambda request: self._fetches.end(request))
        context.on("requestfailed", self._on_request_failed)

    def follow_tab(self, tab: Tab) -> None:
        def on_load(event: dict[str, Any]) -> None:
            is_main = event["frameId"] == tab.main_frame_id
            self.loads.begin(event["frameId"], LOAD_TIMEOUT if is_main else _FRAME_TIMEOUT)

        tab.on("Page.frameRequestedNavigation", self._on_navigation_asked)
        tab.on("Page.frameStartedLoading", on_load)
        tab.on("Page.frameStoppedLoading", lambda event: self.loads.end(event["frameId"]))
        tab.on("Page.frameDetached", lambda event: self.loads.end(event["frameId"]))
        tab.on("Page.windowOpen", lambda _: self.loads.begin("popup", LOAD_TIMEOUT))
        # Playwright tells of a chooser only once it has looked up its input.
        tab.on("Page.fileChooserOpened", lambda _: self.loads.begin("chooser", _ANNOUNCED_TIMEOUT))
        tab.page.on("filechooser", lambda _: self.loads.end("chooser"))

    def follow_download(self, download: pw.Download) -> None:
        """Make the result wait for a download, until `loads.end(download)`."""
        self._has_downloaded = True
        self.loads.begin(download, LOAD_TIMEOUT)
        self.loads.end("download")
        self.loads.end("popup")  # if that is what it began as

    def expect_download(self) -> None:
        """Make the result wait for a download, unless it has begun already."""
        if not self._has_downloaded:
            self.loads.begin("download", _ANNOUNCED_TIMEOUT)

    def forget(self) -> None:
        """Drop what earlier actions left running, so that the next one does not wait for it."""
        self.loads.forget()
        self._fetches.forget()
        self._has_downloaded = False

    async def wait(self, current: Callable[[], Awaitable[Tab]], timeout: float) -> None:
        """Wait until nothing is under way in the `current` tab, and read its title."""
        deadline = anyio.current_time() + timeout
        fetch_timeout: float = _FETCH_TIMEOUT
        timer_timeout = _TIMER_TIMEOUT
        answered = 0
        await self.loads.wait(deadline)
        while True:
            began = anyio.current_time()
            await (await current()).read_title(min(timer_timeout, deadline - began))
            timer_timeout -= anyio.current_time() - began
            if await self.loads.wait(deadline):
                continue
            began = anyio.current_time()
            until = min(deadline, began + fetch_timeout)
            waited = await self._fetches.wait(until)
            if began >= until or not (waited or self._fetches.ended > answered):
                return
            answered = self._fetches.ended
            # A request is reported as finished before its script has been given the answer.
            await (await current()).wait_for_paint()
            fetch_timeout -= anyio.current_time() - began

    def _on_navigation_asked(self, event: dict[str, Any]) -> None:
        key = {"currentTab": event["frameId"], "download": "download"}.get(event["disposition"])
        self.loads.begin(key or "popup", _ANNOUNCED_TIMEOUT)

    def _on_request(self, request: pw.Request) -> None:
        if request.resource_type in ("fetch", "xhr"):
            self._fetches.begin(request, _FETCH_TIMEOUT)

    def _on_request_failed(self, request: pw.Request) -> None:
        self._fetches.end(request)
        response = request.existing_response
        dropped = request.is_navigation_request() and request.failure == "net::ERR_ABORTED"
        if dropped and response and response.status == 200:
            self.expect_download()  # a load that ends as it is answered has become one
