"""Playwright's driver: one Node.js process that speaks to every session's Chromium."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from sandbox.server.backends.resources.browser.page.scripts import READY_ENGINE, REF_ENGINE

if TYPE_CHECKING:
    from playwright.async_api import Playwright

logger = logging.getLogger(__name__)

_STOP_TIMEOUT = 5


class Driver:
    """If the gateway is killed, the driver ends every Chromium and then itself."""

    def __init__(self) -> None:
        self._playwright: Playwright | None = None
        self._starting = anyio.Lock()

    async def running(self) -> Playwright:
        """Return the driver, which is started again if it has died."""
        from playwright.async_api import async_playwright

        async with self._starting:
            with anyio.CancelScope(shield=True):
                if self._playwright and not await _is_responsive(self._playwright):
                    logger.warning("Playwright's driver has died, and is started again.")
                    await self.stop()
                if self._playwright is None:
                    self._playwright = await async_playwright().start()
                    for name, engine in ("ready", READY_ENGINE), ("ref", REF_ENGINE):
                        await self._playwright.selectors.register(name, engine, content_script=True)
            assert self._playwright
            return self._playwright

    async def stop(self) -> None:
        playwright, self._playwright = self._playwright, None
        if playwright:
            with anyio.move_on_after(_STOP_TIMEOUT, shield=True), suppress(OSError):
                await playwright.stop()


async def _is_responsive(playwright: Playwright) -> bool:
    """Its death raises no event, so ask it for something cheap."""
    from playwright.async_api import Error

    try:
        await (await playwright.request.new_context()).dispose()
    except Error:
        return False
    return True
