"""One session's Chromium, from its launch to its end.

Sessions can't share one, even in separate contexts: those have the same clipboard, and the same
main, network and GPU processes, whose memory and CPU could be charged to no session.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from sandbox.server.backends import Background, ResourceGroup
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.chromium.processes import (
    ProcessTree,
    Role,
    wait_for_exit,
)

_CHECK_TIMEOUT = 5
#: Seconds for Chromium to replace its GPU process, before the new one is looked for.
_GPU_RESTART_DELAY = 1


@dataclass
class Chromium:
    """A running Chromium: Playwright's handle on it, its processes, and whether it has crashed."""

    browser: pw.Browser
    proxy: pw.ProxySettings
    processes: ProcessTree
    group: ResourceGroup
    #: Tasks that end with it.
    background: Background
    #: The directory of downloads, if it is in a jail.
    downloads: int | None
    gone: anyio.Event = field(default_factory=anyio.Event)
    #: The limit that it met, if that is why it has gone.
    limit: str | None = None
    #: Called when the GPU process is lost, which Chromium replaces by itself.
    on_gpu_loss: Callable[[], None] = lambda: None
    #: How much of what it sent the driver is not kept there: pictures, results, WebSocket messages.
    relayed_bytes: int = 0
    _reported_hits: dict[str, int] = field(default_factory=dict)

    def take_limit_hit(self) -> str | None:
        """A sentence that names the limit which has been met since the last call, if any."""
        limits, before = self.group.limits, self._reported_hits
        self._reported_hits = limits.hits()
        met = {name for name, hits in self._reported_hits.items() if hits > before.get(name, 0)}
        killed_for, limits.killed_for = limits.killed_for, None
        memory = f"its limit of {limits.memory_mb} MB of memory (box.limits.memory_mb)"
        if limits.eviction:
            return f"The browser was ended, as {limits.eviction}."
        if killed_for == "memory":
            return f"The browser met {memory}, or used the most when the host's memory ran short."
        if "memory" in met:
            return f"The browser met {memory}."
        if "processes" in met:
            return (
                f"The browser met its limit of {limits.processes} processes and threads "
                "(box.limits.processes)."
            )
        return None

    def logged_bytes(self) -> int:
        """The rest of what it has sent: the most that the driver can be keeping. This blocks."""
        return self.processes.bytes_sent() - self.relayed_bytes

    def count_as_relayed(self, socket: pw.WebSocket) -> None:
        """Add the messages of a page's WebSocket to `relayed_bytes`, as they pass."""

        def count(message: str | bytes) -> None:  # bytes travel as base64
            self.relayed_bytes += len(message) * (4 if isinstance(message, bytes) else 3) // 3

        socket.on("framesent", count)
        socket.on("framereceived", count)

    def take_download(self, path: Path) -> int:
        """Open a finished download, which goes when the descriptor is closed."""
        name = str(path) if self.downloads is None else path.name
        # Chromium is not trusted to have left a plain file there.
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.downloads)
        os.unlink(name, dir_fd=self.downloads)
        return fd

    def mark_crashed(self, limit: str | None = None) -> None:
        """Count it as crashed, which has its remaining processes killed."""
        if not self.gone.is_set():
            self.limit = limit or self.take_limit_hit()
            self.gone.set()

    async def check(self) -> None:
        """Find out now whether it has gone, as a call can fail before that is announced."""
        with anyio.move_on_after(_CHECK_TIMEOUT):
            try:
                await (await self.browser.new_browser_cdp_session()).detach()
            except pw.Error:
                self.mark_crashed()

    async def watch_processes(self, *roles: Role) -> None:
        """Start watching for the exit of its processes: those with these roles, or else all."""
        for pid, role in (await anyio.to_thread.run_sync(self.processes.scan)).items():
            if not roles or role in roles:
                self.background.start(self._watch, pid, role)

    async def _watch(self, pid: int, role: Role) -> None:
        await wait_for_exit(pid)
        if role == "GPU":
            self.on_gpu_loss()
            await anyio.sleep(_GPU_RESTART_DELAY)
            await self.watch_processes("GPU")
        else:
            # Chromium would run on: with no zygote it opens no page, and a new network process
            # has neither the cookies nor the proxy.
            self.mark_crashed()
