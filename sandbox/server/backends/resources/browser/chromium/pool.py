"""Keeps a few browsers ready, so that a new session needn't wait for Chromium to start."""

from __future__ import annotations

import logging
from collections import deque

import anyio
import h11
from anyio.abc import ByteStream
from msgspec import to_builtins

from sandbox.net.egress import Destination, Response
from sandbox.server.backends import Background, NotPermitted, OverLimit, ToolError, Unavailable
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.chromium.instance import Chromium
from sandbox.server.backends.resources.browser.chromium.launch import Launcher
from sandbox.server.backends.resources.browser.chromium.proxy import Network
from sandbox.server.backends.resources.browser.network.urls import origin_of
from sandbox.server.backends.resources.browser.page.errors import explain
from sandbox.server.backends.resources.browser.page.log_throttle import THROTTLE_LOG
from sandbox.server.backends.resources.browser.page.scripts import NOTE_ACTIVITY
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.settings import BrowserOptions, HttpCredentials
from sandbox.server.backends.resources.browser.snapshot.capture import warm_up

logger = logging.getLogger(__name__)

#: A spare is replaced once its session has had time for its first page, or has ended.
_REFILL_DELAY = 0.25


class PooledBrowser:
    """A new Chromium with its context and first tab, held by one task. A spare until `assign`."""

    # Set once it is ready.
    chromium: Chromium
    context: pw.BrowserContext
    first_tab: Tab

    def __init__(self, launcher: Launcher, background: Background) -> None:
        self.is_open = False
        #: Why it never became ready, if it didn't.
        self.failure: ToolError = Unavailable("Chromium crashed as it started.")
        self._options = BrowserOptions()
        self._credentials: HttpCredentials | None = None
        self._network: Network | None = None
        self._assigned = anyio.Event()
        #: Set once it has started and warmed up, or has failed.
        self.prepared = anyio.Event()
        self._ready_or_failed = anyio.Event()
        self._task = background.start(self._run, launcher)

    @property
    def has_failed(self) -> bool:
        return self._ready_or_failed.is_set() and (not self.is_open or self.chromium.gone.is_set())

    def assign(
        self, options: BrowserOptions, credentials: HttpCredentials | None, network: Network
    ) -> None:
        """Give it to a session, with that session's options and network."""
        self._options, self._credentials, self._network = options, credentials, network
        self._assigned.set()

    async def wait_until_ready(self) -> bool:
        """Wait until its session can use it. Return False if it has failed instead."""
        await self._ready_or_failed.wait()
        return not self.has_failed

    async def close(self) -> None:
        self._task.cancel()
        await self._task.wait()

    async def _run(self, launcher: Launcher) -> None:
        try:
            async with launcher.run(self) as self.chromium:
                self.chromium.background.start(self._keep_context, launcher)
                await self.chromium.gone.wait()
                logger.warning("A Chromium has crashed. %s", self.chromium.limit or "")
                if self.chromium.limit:
                    self.failure = OverLimit(f"Chromium could not start. {self.chromium.limit}")
        except ToolError as error:
            self.failure = error
        finally:
            self.prepared.set()
            self._ready_or_failed.set()

    async def _keep_context(self, launcher: Launcher) -> None:
        try:
            opened_with = self._options, self._credentials
            await self._open(*opened_with)
            await self.chromium.watch_processes()
            if not self._assigned.is_set():
                await warm_up(self.first_tab)
            self.prepared.set()
            await self._assigned.wait()
            if (self._options, self._credentials) != opened_with:
                await self.context.close()
                await self._open(self._options, self._credentials)
            self.is_open = True
            self._ready_or_failed.set()
            with launcher.driver_guard.watching(self.chromium):
                await anyio.sleep_forever()
        except pw.Error as error:
            logger.warning("Chromium could not make a context: %s", error.message)
            self.failure = ToolError(f"Chromium could not make a context: {explain(error)}")
        finally:
            self.is_open = False
            self.chromium.mark_crashed()

    async def _open(self, options: BrowserOptions, credentials: HttpCredentials | None) -> None:
        permissions = ["clipboard-read", "clipboard-write", *options.permissions]
        place: pw.Geolocation | None = None
        login: pw.HttpCredentials | None = None
        if options.geolocation:
            permissions.append("geolocation")
            place = to_builtins(options.geolocation)
        if credentials:
            login = to_builtins(credentials) | {"origin": origin_of(credentials.origin)}
        self.context = await self.chromium.browser.new_context(
            proxy=self.chromium.proxy,
            viewport={"width": options.viewport.width, "height": options.viewport.height},
            locale=options.locale,
            timezone_id=options.timezone,
            user_agent=options.user_agent or None,
            geolocation=place,
            http_credentials=login,
            ignore_https_errors=options.ignore_https_errors,
            permissions=permissions,  # nobody could answer a prompt
        )
        self.context.set_default_timeout(0)  # each call brings its own deadline
        await self.context.add_init_script(f"{THROTTLE_LOG};\n{NOTE_ACTIVITY}")
        self.first_tab = await Tab.attach(await self.context.new_page())

    async def route(self, destination: Destination, request: h11.Request) -> Response | None:
        return await self._session_network().route(destination, request)

    async def connect(self, host: str, port: int) -> ByteStream:
        return await self._session_network().connect(host, port)

    def _session_network(self) -> Network:
        if self._network is None:
            raise NotPermitted("This browser belongs to no session.")
        return self._network


class Pool:
    """The spare browsers. Each goes to one session, and is ended with it."""

    def __init__(self, launcher: Launcher, size: int, background: Background) -> None:
        self._launcher = launcher
        self._size = size
        self._background = background
        self._spares: deque[PooledBrowser] = deque()

    async def start(self) -> None:
        """Start the spares. Raises Unavailable if Chromium can't run here."""
        first = self._launch()
        self._spares.append(first)
        await first.prepared.wait()
        if first.has_failed:
            raise first.failure
        if not self._size:
            await self._spares.pop().close()
        self._refill()
        for spare in list(self._spares):
            await spare.prepared.wait()

    async def stop(self) -> None:
        self._size = 0
        while self._spares:
            await self._spares.pop().close()
        await self._launcher.driver.stop()

    def take(
        self, options: BrowserOptions, credentials: HttpCredentials | None, network: Network
    ) -> PooledBrowser:
        """Return a session's browser, which may still be starting."""
        self._spares = deque(spare for spare in self._spares if not spare.has_failed)
        browser = self._spares.popleft() if self._spares else self._launch()
        browser.assign(options, credentials, network)
        self._background.start(self._refill_soon)
        return browser

    async def discard(self, browser: PooledBrowser) -> None:
        """End a session's browser. None is ever used again."""
        await browser.close()
        self._refill()

    def _launch(self) -> PooledBrowser:
        return PooledBrowser(self._launcher, self._background)

    async def _refill_soon(self) -> None:
        await anyio.sleep(_REFILL_DELAY)
        self._refill()

    def _refill(self) -> None:
        while len(self._spares) < self._size:
            self._spares.append(self._launch())
