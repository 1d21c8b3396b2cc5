"""A browser context that no other session has used, in a Chromium of its own."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import anyio
from anyio.abc import ByteStream

from sandbox.concurrency.background import Background
from sandbox.net.egress import Connect
from sandbox.server.backends.resources.browser.chromium import Chromium
from sandbox.server.backends.resources.browser.launcher import Launcher
from sandbox.server.backends.resources.browser.rationing import RATION_LOG
from sandbox.server.backends.resources.browser.settings import BrowserOptions
from sandbox.server.backends.resources.browser.snapshots import warm_up
from sandbox.server.backends.resources.browser.tab import Tab
from schemas.errors import NotPermitted, OverLimit, ToolError, Unavailable

if TYPE_CHECKING:
    from playwright.async_api import BrowserContext

logger = logging.getLogger(__name__)


class Context:
    """One task holds the Chromium, the context and its first tab. It is a spare until `assign`."""

    # Set once it is ready.
    chromium: Chromium
    context: BrowserContext
    first_tab: Tab

    def __init__(self, launcher: Launcher, background: Background) -> None:
        self.is_open = False
        #: Why it never became ready, if it didn't.
        self.failure: ToolError = Unavailable("Chromium crashed as it started.")
        self._options = BrowserOptions()
        self._connect: Connect | None = None
        self._assigned = anyio.Event()
        self._prepared = anyio.Event()
        self._settled = anyio.Event()
        self._task = background.start(self._live, launcher)

    @property
    def has_failed(self) -> bool:
        return self._settled.is_set() and (not self.is_open or self.chromium.gone.is_set())

    def assign(self, options: BrowserOptions, connect: Connect) -> None:
        """Give it to a session, to whose network `connect` leads."""
        self._options, self._connect = options, connect
        self._assigned.set()

    async def wait_until_prepared(self) -> None:
        """Wait until it has done all that a spare can, or has failed."""
        await self._prepared.wait()

    async def wait_until_ready(self) -> bool:
        """Wait until its session can use it. Return False if it has failed instead."""
        await self._settled.wait()
        return not self.has_failed

    async def close(self) -> None:
        self._task.cancel()
        await self._task.wait()

    async def _live(self, launcher: Launcher) -> None:
        try:
            async with launcher.run(self._dial) as self.chromium:
                self.chromium.background.start(self._hold, launcher)
                await self.chromium.gone.wait()
                logger.warning("A Chromium has crashed. %s", self.chromium.limit or "")
                if self.chromium.limit:
                    self.failure = OverLimit(f"Chromium could not start. {self.chromium.limit}")
        except ToolError as error:
            self.failure = error
        finally:
            self._prepared.set()
            self._settled.set()

    async def _hold(self, launcher: Launcher) -> None:
        from playwright.async_api import Error

        try:
            await self._open(options := self._options)
            await self.chromium.watch_processes()
            if not self._assigned.is_set():
                await warm_up(self.first_tab)
            self._prepared.set()
            await self._assigned.wait()
            if self._options != options:
                await self.context.close()
                await self._open(self._options)
            self.is_open = True
            self._settled.set()
            with launcher.driver_guard.watching(self.chromium):
                await anyio.sleep_forever()
        except Error as error:
            logger.warning("Chromium could not make a context: %s", error.message)
        finally:
            self.is_open = False
            self.chromium.give_up()

    async def _open(self, options: BrowserOptions) -> None:
        self.context = await self.chromium.browser.new_context(
            proxy=self.chromium.proxy,
            viewport={"width": options.viewport.width, "height": options.viewport.height},
            locale=options.locale,
            timezone_id="UTC",
            ignore_https_errors=options.ignore_https_errors,
            permissions=["clipboard-read", "clipboard-write"],  # nobody could answer a prompt
        )
        self.context.set_default_timeout(0)  # each call brings its own deadline
        await self.context.add_init_script(RATION_LOG)
        self.first_tab = await Tab.attach(await self.context.new_page())

    async def _dial(self, host: str, port: int) -> ByteStream:
        if self._connect is None:
            raise NotPermitted("This browser belongs to no session.")
        return await self._connect(host, port)
