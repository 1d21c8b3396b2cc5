"""Playwright's driver: one Node.js process that speaks to every session's Chromium."""

from __future__ import annotations

import logging
from contextlib import suppress

import anyio

from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.scripts import SELECTOR_ENGINES

logger = logging.getLogger(__name__)

_STOP_TIMEOUT = 5


class Driver:
    """The driver process. If the gateway is killed, it ends every Chromium and then itself."""

    def __init__(self) -> None:
        self._playwright: pw.Playwright | None = None
        self._starting = anyio.Lock()

    async def running(self) -> pw.Playwright:
        """Return the driver, which is started again if it has died."""
        async with self._starting:
            with anyio.CancelScope(shield=True):
                if self._playwright and not await _is_responsive(self._playwright):
                    logger.warning("Playwright's driver has died, and is started again.")
                    await self.stop()
                if self._playwright is None:
                    self._playwright = await pw.async_playwright().start()
                    for name, engine in SELECTOR_ENGINES.items():
                        await self._playwright.selectors.register(name, engine, content_script=True)
            assert self._playwright
            return self._playwright

    async def stop(self) -> None:
        playwright, self._playwright = self._playwright, None
        if playwright:
            with anyio.move_on_after(_STOP_TIMEOUT, shield=True), suppress(OSError):
                await playwright.stop()


async def _is_responsive(playwright: pw.Playwright) -> bool:
    """Whether the driver is alive. Its death raises no event, so this makes a cheap call."""
    try:
        await (await playwright.request.new_context()).dispose()
    except pw.Error:
        return False
    return True
