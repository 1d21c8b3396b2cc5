"""A session's tabs: opening and closing them, and noting what happens in them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import anyio

from sandbox.concurrency.notifier import Notifier
from sandbox.server.backends import Box, OverLimit
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.chromium.instance import Chromium
from sandbox.server.backends.resources.browser.chromium.pool import Pool, PooledBrowser
from sandbox.server.backends.resources.browser.network.downloads import Downloader
from sandbox.server.backends.resources.browser.network.router import Router
from sandbox.server.backends.resources.browser.network.urls import origin_of
from sandbox.server.backends.resources.browser.network.workspace_site import WorkspaceSite
from sandbox.server.backends.resources.browser.page.dialogs import Dialogs
from sandbox.server.backends.resources.browser.page.settling import LOAD_TIMEOUT, Settler
from sandbox.server.backends.resources.browser.page.tab import Tab, clean
from sandbox.server.backends.resources.browser.settings import (
    BrowserOptions,
    BrowserSettings,
    HttpCredentials,
)
from sandbox.server.backends.resources.browser.types import MAX_MESSAGE_CHARS, Download, Event

MAX_EVENTS = 30
#: How many of a page's errors one result tells, and how much of each. browser:console has more.
_MAX_ERRORS, _MAX_ERROR_CHARS = 3, 300


class EventLog:
    """What has happened in a session's browser since its last result."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        #: How many dialogs have opened, including those whose events have been crowded out.
        self.dialogs = 0

    def note(self, event: Event) -> None:
        if event.type == "error":
            errors = [earlier for earlier in self._events if earlier.type == "error"]
            if event in errors or len(errors) >= _MAX_ERRORS:
                return
        last = self._events[-1] if self._events else None
        if last and last.type == event.type == "navigation" and last.tab == event.tab:
            self._events.pop()  # or a URL that keeps changing would crowd out the rest
        self._events.append(event)
        self.dialogs += event.type == "dialog"

    def take(self) -> list[Event]:
        events = list(self._events)
        self._events.clear()
        self.dialogs = 0
        return events


#: How many alerts are accepted between two results. The next is left open, to stop a loop of them.
_MAX_ALERTS = 10
#: How many browsers a call tries. A spare may turn out to have been lost with the last one.
_MAX_STARTS = 3


class Window:
    """A session's tabs and their events. It outlives a crashed Chromium, and takes another."""

    def __init__(
        self, pool: Pool, box: Box, settings: BrowserSettings, options: BrowserOptions, disk_mb: int
    ) -> None:
        self.settings = settings
        self.options = options
        self.credentials: HttpCredentials | None = None
        self.site = WorkspaceSite(box)
        self.router = Router(box, self.site)
        self.downloader = Downloader(box, settings.max_download_mb, disk_mb)
        self.tabs: dict[int, Tab] = {}
        self.active: Tab | None = None
        self.dialogs = Dialogs()
        self.events = EventLog()
        self.settler = Settler()
        #: Notified when the active tab changes, and when a dialog opens or a page crashes.
        self.changed = Notifier()
        #: How many times pages, or Chromium itself, have crashed under this window.
        self.crashes = 0
        #: A sentence that names the limit which caused the last crash, if one did.
        self.crash_limit: str | None = None
        #: The URL that a tab last asked for as its document, redirects followed.
        self.last_requested = ""
        self.browser: PooledBrowser = pool.take(options, None, self.router)
        self._pool = pool
        self._host_groups = box.host_groups
        self._is_attached = False
        #: The id of the newest tab. None is used twice.
        self.last_tab_id = 0
        self._opening = anyio.Lock(fast_acquire=True)
        self._adopting: set[pw.Page] = set()

    @property
    def chromium(self) -> Chromium:
        return self.browser.chromium

    async def close(self) -> None:
        if self._is_attached:
            self._host_groups.discard(self.chromium.group)
        await self._pool.discard(self.browser)

    async def restart(self, options: BrowserOptions, credentials: HttpCredentials | None) -> None:
        """Go on in a new, blank browser. If that can't start, the present one is kept."""
        async with self._opening:
            unused = self._pool.take(options, credentials, self.router)
            try:
                if not await unused.wait_until_ready():
                    raise unused.failure
                self._detach()
                self.browser, unused = unused, self.browser
                self.options, self.credentials = options, credentials
                self._attach()
            finally:
                with anyio.CancelScope(shield=True):
                    await self._pool.discard(unused)

    async def current(self) -> Tab:
        """Return the active tab, opening a new one if none is left or Chromium has crashed."""
        async with self._opening:
            if self._is_attached and self.browser.has_failed:
                self._detach()
                self._note_crash(
                    Event("crash", message="Chromium crashed. Tabs and cookies are lost."),
                    self.chromium.limit,
                )
            if not self._is_attached:
                await self._wait_for_chromium()
                self._attach()
            return self.active or await self.new_tab()

    async def _wait_for_chromium(self) -> None:
        for _ in range(_MAX_STARTS):
            if self.browser.has_failed:
                await self.browser.close()
                self.browser = self._pool.take(self.options, self.credentials, self.router)
            if await self.browser.wait_until_ready():
                return
        raise self.browser.failure

    def _detach(self) -> None:
        self._is_attached = False
        self._host_groups.discard(self.chromium.group)
        self.tabs.clear()
        self.dialogs.waiting.clear()
        self.active = None

    def _attach(self) -> None:
        self._is_attached = True
        self._host_groups.add(self.chromium.group)
        context = self.browser.context
        self.router.listen(context)
        self.settler.follow_context(context)
        context.on("page", self._on_page)
        context.on("dialog", self._on_dialog)
        context.on("download", self._on_download)
        context.on("request", self._on_request)
        context.on("response", self._on_response)
        self.chromium.on_gpu_loss = self._on_gpu_loss
        self.chromium.background.start(self._await_crash, self.chromium)
        self._add(self.browser.first_tab)

    async def new_tab(self) -> Tab:
        if len(self.tabs) >= self.settings.max_tabs:
            raise OverLimit(f"A session may have {self.settings.max_tabs} tabs. Close one first.")
        page = await self.browser.context.new_page()
        while page in self._adopting:
            await self.changed.wait()
        return self.tab_of(page) or await self.new_tab()

    def tab_of(self, page: pw.Page | None) -> Tab | None:
        return next((tab for tab in self.tabs.values() if tab.page is page), None)

    def activate(self, tab: Tab | None) -> None:
        self.active = tab
        self.changed.notify()

    def _add(self, tab: Tab) -> None:
        tab.id = self.last_tab_id = self.last_tab_id + 1
        self.tabs[tab.id] = tab
        page = tab.page
        page.on("close", lambda _: self._remove(tab))
        page.on("crash", lambda _: self._on_page_crash(tab))
        page.on("framenavigated", lambda frame: self._on_navigated(tab, frame))
        page.on("filechooser", lambda chooser: self._on_file_chooser(tab, chooser))
        page.on("pageerror", lambda error: self._on_error(tab, error))
        page.on("websocket", self.chromium.count_as_relayed)
        tab.on("Page.javascriptDialogClosed", lambda _: self.dialogs.forget(page))
        self.settler.follow_tab(tab)
        self.activate(tab)

    def _remove(self, tab: Tab) -> None:
        if self.tabs.pop(tab.id, None):
            self.events.note(Event("tab_closed", tab.id))
            self.dialogs.forget(tab.page)
            self.settler.loads.end(tab.main_frame_id)
            if tab is self.active:
                opener = tab.opener and self.tabs.get(tab.opener.id)
                self.activate(opener or next(reversed(self.tabs.values()), None))

    def _start(self, work: Callable[..., Any], *arguments: object) -> None:
        """Run work on a page in the background. The page may close at any time."""

        async def run() -> None:
            with suppress(pw.Error):
                await work(*arguments)

        if self.browser.is_open:
            self.chromium.background.start(run)

    def _on_page(self, page: pw.Page) -> None:
        if not page.url:  # it turned out to be a download, and would stay empty
            self.settler.expect_download()
            self._start(page.close)
        elif len(self.tabs) + len(self._adopting) >= self.settings.max_tabs:
            limit = f"A popup was closed, as a session may have {self.settings.max_tabs} tabs."
            self.events.note(
                Event("tab_closed", url=self.site.display_url(page.url), message=limit)
            )
            self._start(page.close)
        else:
            self._adopting.add(page)
            self.settler.loads.begin(page, LOAD_TIMEOUT)
            self._start(self._adopt, page)
        self.settler.loads.end("popup")

    async def _adopt(self, page: pw.Page) -> None:
        try:
            try:
                tab = await Tab.attach(page)
                tab.opener = self.tab_of(await page.opener())
                if page.is_closed():
                    return
                self._add(tab)
                self.events.note(Event("tab_opened", tab.id, self.site.display_url(page.url)))
            finally:
                self._adopting.discard(page)
                self.changed.notify()
            await page.wait_for_load_state(timeout=LOAD_TIMEOUT * 1000)
        finally:
            self.settler.loads.end(page)

    def _on_navigated(self, tab: Tab, frame: pw.Frame) -> None:
        if not frame.parent_frame:
            self.events.note(Event("navigation", tab.id, self.site.display_url(frame.url)))

    def _on_request(self, request: pw.Request) -> None:
        if self._tab_loaded_by(request):
            self.last_requested = request.url

    def _on_response(self, response: pw.Response) -> None:
        if tab := self._tab_loaded_by(response.request):
            tab.status = response.status
            if tab.status == HTTPStatus.UNAUTHORIZED and "www-authenticate" in response.headers:
                cure = f"Configure the browser's `http_credentials` for {origin_of(response.url)}."
                self.events.note(Event("authentication", tab.id, message=cure))

    def _on_error(self, tab: Tab, error: pw.Error) -> None:
        message = f"{error.name}: {error.message}" if error.name else error.message
        self.events.note(Event("error", tab.id, message=clean(message, _MAX_ERROR_CHARS)))

    def _tab_loaded_by(self, request: pw.Request) -> Tab | None:
        with suppress(pw.Error):  # a popup's first request has no frame yet
            if request.is_navigation_request() and not request.frame.parent_frame:
                return self.tab_of(request.frame.page)
        return None

    def _on_dialog(self, dialog: pw.Dialog) -> None:
        tab = self.tab_of(dialog.page)
        message = clean(dialog.message, MAX_MESSAGE_CHARS)
        self.events.note(
            Event("dialog", tab.id if tab else None, kind=dialog.type, message=message)
        )
        if dialog.type == "beforeunload" or (
            dialog.type == "alert" and self.events.dialogs <= _MAX_ALERTS
        ):
            self._start(dialog.accept)  # there is nothing to decide
        else:
            self.dialogs.waiting.append(dialog)
            self.activate(tab or self.active)

    def _on_file_chooser(self, tab: Tab, chooser: pw.FileChooser) -> None:
        tab.file_chooser = chooser
        self.events.note(
            Event("file_chooser", tab.id, message="Choose files with the upload tool.")
        )
        self.changed.notify()

    def _on_download(self, source: pw.Download) -> None:
        self.settler.follow_download(source)
        self._start(self._save, source)

    async def _save(self, source: pw.Download) -> None:
        entry = Download(self.site.display_url(source.url))
        await self.downloader.save(source, entry, self.chromium)
        self.events.note(Event("download", url=entry.url, path=entry.path, message=entry.error))
        self.settler.loads.end(source)

    def _on_page_crash(self, tab: Tab) -> None:
        self.crash_limit = self.chromium.take_limit_hit()
        url = self.site.display_url(tab.page.url)
        self._note_crash(Event("crash", tab.id, url, message="The tab crashed."), self.crash_limit)
        self.crashes += 1
        self._remove(tab)
        self.changed.notify()
        self._start(tab.page.close)

    def _on_gpu_loss(self) -> None:
        message = "Chromium's GPU process crashed. Tabs are kept, but a canvas may be blank."
        self._note_crash(Event("crash", message=message), self.chromium.take_limit_hit())

    def _note_crash(self, event: Event, limit: str | None) -> None:
        if limit:
            event.message = f"{event.message} {limit}"
        self.events.note(event)

    async def _await_crash(self, chromium: Chromium) -> None:
        try:
            await anyio.sleep_forever()  # cancelled when Chromium goes
        finally:
            self.crash_limit = chromium.limit
            self.crashes += 1
            self.changed.notify()
