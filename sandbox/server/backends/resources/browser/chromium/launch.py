"""Starts Chromiums: confined, held to limits, and a few at a time."""

from __future__ import annotations

import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import psutil

from sandbox.concurrency.background import open_background
from sandbox.in_box import SYSTEM_PATH
from sandbox.server.backends import HostLimits, Unavailable
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.chromium.driver import Driver
from sandbox.server.backends.resources.browser.chromium.driver_guard import DriverGuard
from sandbox.server.backends.resources.browser.chromium.instance import Chromium
from sandbox.server.backends.resources.browser.chromium.jail import (
    ChromiumJail,
    receive_descriptors,
)
from sandbox.server.backends.resources.browser.chromium.processes import ProcessTree, kill_group
from sandbox.server.backends.resources.browser.chromium.proxy import Network, open_proxy
from sandbox.server.backends.resources.browser.page.errors import startup_error
from sandbox.server.backends.resources.browser.settings import BrowserSettings

logger = logging.getLogger(__name__)

# Beside Playwright's own, which turn off updates, metrics and other background traffic.
_SWITCHES = (
    "--disable-quic",
    # The full browser asks this server about every form. It never dials port 1.
    "--autofill-server-url=http://nowhere.invalid:1/",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",  # the full browser's name for it
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
    # What belongs to no context goes to a proxy whose name, by the rule above, never resolves.
    "--proxy-server=http://nowhere.invalid",
    "--disable-smooth-scrolling",
)
_ENVIRONMENT: dict[str, str | float | bool] = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}
_LAUNCH_TIMEOUT = 120
_CLOSE_TIMEOUT = 5

# What Playwright starts. With SIGXFSZ ignored, a download past the limit fails and no more.
_SCRIPT = """#!/bin/sh
echo $$ > {pid_file}
trap '' XFSZ
ulimit -c 0
ulimit -f {max_file_blocks}
exec {command} "$@"
"""
_BLOCKS_PER_MB = 2048


@dataclass(frozen=True)
class Confinement:
    """Whether Chromium runs in bubblewrap, and whether in its own sandbox."""

    jailed: bool
    own_sandbox: bool

    def __str__(self) -> str:
        layers = ["bubblewrap"] * self.jailed + ["its own sandbox"] * self.own_sandbox
        return f"in {' and '.join(layers)}" if layers else "unconfined"


_JAILED = [Confinement(True, True), Confinement(True, False)]
#: What each value of the setting tries, best first.
_CONFINEMENTS = {
    "auto": [*_JAILED, Confinement(False, True)],
    "bubblewrap": _JAILED,
    "chromium": [Confinement(False, True)],
    "none": [Confinement(False, False)],
}


class Launcher:
    """Starts each Chromium in the strongest confinement that works on this host."""

    def __init__(self, executable: Path, settings: BrowserSettings, limits: HostLimits) -> None:
        self.driver = Driver()
        self.driver_guard = DriverGuard()
        self._executable = executable
        self._settings = settings
        self._limits = limits
        #: What the first launch found to work. Later ones never settle for less.
        self._confinement: Confinement | None = None
        self._jail: ChromiumJail | None = None
        self._launches = anyio.Semaphore(os.cpu_count() or 1)

    @asynccontextmanager
    async def run(self, network: Network) -> AsyncIterator[Chromium]:
        """Yield a new Chromium, whose requests go to `network`. Raises Unavailable."""
        known = self._confinement
        problems = {}
        async with AsyncExitStack() as stack:
            for confinement in [known] if known else _CONFINEMENTS[self._settings.confinement]:
                try:
                    chromium = await stack.enter_async_context(self._run(confinement, network))
                except (Unavailable, OSError) as error:
                    problems[str(error)] = f"Chromium did not start {confinement}: {error}"
                    continue
                if not known:
                    level = logging.INFO if confinement.own_sandbox else logging.WARNING
                    logger.log(level, "Chromium runs %s", confinement)
                    self._confinement = confinement
                yield chromium
                return
        raise Unavailable(f"{' '.join(problems.values())} See Confinement in docs/browser.md.")

    @asynccontextmanager
    async def _run(self, confinement: Confinement, network: Network) -> AsyncIterator[Chromium]:
        async with AsyncExitStack() as stack:
            listener = downloads = None
            async with self._launches:
                group = await stack.enter_async_context(self._limits.group())
                # Playwright can't call off a launch, which would leave a Chromium that nobody ends.
                with anyio.CancelScope(shield=True), ExitStack() as launching:
                    directory = launching.enter_context(_temporary_directory())
                    command, server = [str(self._executable)], None
                    if confinement.jailed:
                        self._jail = self._jail or await anyio.to_thread.run_sync(
                            ChromiumJail, self._executable, self._settings, self._limits.memory_mb
                        )
                        command, server = launching.enter_context(self._jail.prepare(directory))
                    browser = await self._launch(directory, [*group.prefix, *command], confinement)
                    stack.push_async_callback(_close, browser)
                    pid = int((directory / "pid").read_text())
                    try:
                        processes = ProcessTree(pid)
                    except psutil.NoSuchProcess:
                        raise Unavailable("It crashed as it started.") from None
                    stack.callback(processes.kill)
                    group.track(pid)
                    if server:
                        listener, downloads = receive_descriptors(server)
                        stack.enter_context(listener)
                        stack.callback(os.close, downloads)
            proxy = await stack.enter_async_context(open_proxy(network, listener))
            background = await stack.enter_async_context(open_background())
            chromium = Chromium(browser, proxy, processes, group, background, downloads)
            browser.on("disconnected", lambda _: chromium.mark_crashed())
            stack.callback(chromium.gone.set)
            yield chromium

    async def _launch(
        self, directory: Path, command: list[str], confinement: Confinement
    ) -> pw.Browser:
        settings = self._settings
        script = directory / "chromium"
        script.write_text(
            _SCRIPT.format(
                pid_file=shlex.quote(str(directory / "pid")),
                max_file_blocks=settings.max_download_mb * _BLOCKS_PER_MB,
                command=shlex.join(command),
            )
        )
        script.chmod(0o700)
        playwright = await self.driver.running()
        try:
            return await playwright.chromium.launch(
                executable_path=script,
                args=[*_SWITCHES, f"--js-flags=--max-old-space-size={settings.max_heap_mb}"],
                ignore_default_args=["--disable-ipc-flooding-protection"],  # it shields the driver
                env=_ENVIRONMENT,
                chromium_sandbox=confinement.own_sandbox,
                downloads_path=directory if confinement.jailed else None,
                handle_sigint=False,
                timeout=_LAUNCH_TIMEOUT * 1000,
            )
        except pw.Error as error:
            logger.debug("Chromium did not start %s: %s", confinement, error.message)
            # A driver that died has left it running, and bubblewrap may not yet watch its parent.
            with suppress(OSError, ValueError):
                kill_group(int((directory / "pid").read_text()))
            raise Unavailable(startup_error(error)) from None


@contextmanager
def _temporary_directory() -> Iterator[Path]:
    """A private directory. If the gateway is killed, a shell sees its stdin end and removes it."""
    with tempfile.TemporaryDirectory(prefix="towline-browser-") as directory:
        command = ["/bin/sh", "-c", 'read _; exec /bin/rm -rf -- "$0"', directory]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env={}, process_group=0) as shell:
            try:
                yield Path(directory)
            finally:
                shell.kill()


async def _close(browser: pw.Browser) -> None:
    """Have Playwright forget it, and remove its temporary directories."""
    with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True), suppress(pw.Error):
        await browser.close()
