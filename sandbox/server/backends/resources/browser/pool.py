"""Keeps a few browsers ready, so that a new session needn't wait for Chromium to start."""

from collections import deque

import anyio

from sandbox.concurrency.background import Background
from sandbox.net.egress import Connect
from sandbox.server.backends.resources.browser.contexts import Context
from sandbox.server.backends.resources.browser.launcher import Launcher
from sandbox.server.backends.resources.browser.settings import BrowserOptions

#: A spare is replaced once its session has had time for its first page, or has ended.
_REFILL_DELAY = 0.25


class Pool:
    def __init__(self, launcher: Launcher, size: int, background: Background) -> None:
        self._launcher = launcher
        self._size = size
        self._background = background
        self._spares: deque[Context] = deque()

    async def start(self) -> None:
        """Raises Unavailable if Chromium can't run here."""
        first = Context(self._launcher, self._background)
        self._spares.append(first)
        await first.wait_until_prepared()
        if first.has_failed:
            raise first.failure
        if not self._size:
            await self._spares.pop().close()
        self._refill()
        for spare in list(self._spares):
            await spare.wait_until_prepared()

    async def stop(self) -> None:
        self._size = 0
        while self._spares:
            await self._spares.pop().close()
        await self._launcher.driver.stop()

    def take(self, options: BrowserOptions, connect: Connect) -> Context:
        """Return a session's browser, which may still be starting."""
        self._spares = deque(spare for spare in self._spares if not spare.has_failed)
        if self._spares:
            context = self._spares.popleft()
        else:
            context = Context(self._launcher, self._background)
        context.assign(options, connect)
        self._background.start(self._refill_soon)
        return context

    async def discard(self, context: Context) -> None:
        """End a session's browser. None is ever used again."""
        await context.close()
        self._refill()

    async def _refill_soon(self) -> None:
        await anyio.sleep(_REFILL_DELAY)
        self._refill()

    def _refill(self) -> None:
        while len(self._spares) < self._size:
            self._spares.append(Context(self._launcher, self._background))
