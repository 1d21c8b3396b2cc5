"""The `browser` backend: starts the pool of browsers, and gives each session one."""

from typing import Any

import anyio

from sandbox.concurrency.background import import_off_loop
from sandbox.server.backends import Backend, Box
from sandbox.server.backends.resources.browser import saved_state
from sandbox.server.backends.resources.browser.chromium.executable import find_chromium
from sandbox.server.backends.resources.browser.chromium.launch import Launcher
from sandbox.server.backends.resources.browser.chromium.pool import Pool
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.tabs import Window
from sandbox.server.backends.resources.browser.settings import BrowserOptions, BrowserSettings
from sandbox.server.backends.resources.browser.tools.forms import FormTools
from sandbox.server.backends.resources.browser.tools.mouse import MouseTools
from sandbox.server.backends.resources.browser.tools.navigation import NavigationTools
from sandbox.server.backends.resources.browser.tools.options import OptionTools
from sandbox.server.backends.resources.browser.tools.reading import ReadingTools
from sandbox.server.backends.resources.browser.tools.takeover import TakeoverTools
from sandbox.server.backends.resources.browser.tools.transfer import TransferTools


# Tools are listed from the last base to the first.
class BrowserBackend(
    TakeoverTools,
    OptionTools,
    TransferTools,
    FormTools,
    MouseTools,
    ReadingTools,
    NavigationTools,
    Backend,
):
    """The `browser:*` tools, and the life cycle of the browsers that they use."""

    name, description, version = "browser", "A private browser that sees the box's localhost", "1.0"
    Settings = BrowserSettings
    Options = BrowserOptions
    settings: BrowserSettings

    _pool: Pool | None = None

    async def warmup(self) -> None:
        executable = await anyio.to_thread.run_sync(
            find_chromium, self.settings.executable, self.config_directory
        )
        await import_off_loop("playwright.async_api")
        launcher = Launcher(executable, self.settings, self.host_limits)
        self.background.keep_running(launcher.driver_guard.run)
        self._pool = Pool(launcher, self.settings.spare_contexts, self.background)
        try:
            await self._pool.start()
        except BaseException:  # `shutdown` follows only a `warmup` that succeeded
            with anyio.CancelScope(shield=True):
                await self._pool.stop()
            raise

    async def shutdown(self) -> None:
        if self._pool:
            await self._pool.stop()

    async def initialize(
        self, worker_id: str, config: dict[str, Any], box: Box, options: BrowserOptions
    ) -> dict[str, Any]:
        assert self._pool
        window = Window(self._pool, box, self.settings, options, self.host_limits.disk_mb)
        actions = Actions(window)
        try:
            await actions.current()  # so that `session:open` reports a browser that can't start
        except BaseException:  # `cleanup` follows only an `initialize` that succeeded
            with anyio.CancelScope(shield=True):
                await window.close()
            raise
        return {"actions": actions, "watchers": 0}

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        await session_info["actions"].window.close()

    async def checkpoint(
        self, worker_id: str, session_info: dict[str, Any], not_saved: list[str]
    ) -> saved_state.SavedBrowser:
        return await saved_state.save(session_info["actions"], not_saved)

    async def restore(
        self,
        worker_id: str,
        session_info: dict[str, Any],
        state: saved_state.SavedBrowser,
        box: Box,
    ) -> None:
        await saved_state.restore(session_info["actions"], state, box)
