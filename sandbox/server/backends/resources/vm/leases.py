"""Desktops that already run on other machines, each leased to one session at a time."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import anyio

from sandbox.net.ssh import ChannelStream, connect, open_watchdog
from sandbox.server.backends import Background, OverLimit, ToolError, Unavailable, report_progress
from sandbox.server.backends.resources.vm.desktop import Desktop
from sandbox.server.backends.resources.vm.errors import DesktopLost
from sandbox.server.backends.resources.vm.helper import HELPER_ARGV, open_helper
from sandbox.server.backends.resources.vm.in_box import service
from sandbox.server.backends.resources.vm.settings import RemoteDesktop
from sandbox.server.backends.resources.vm.vnc.connection import open_vnc

logger = logging.getLogger(__name__)


class Leases:
    """The pool of remote desktops."""

    def __init__(self, desktops: Sequence[RemoteDesktop], timeout: float) -> None:
        self._free = list(desktops)  # least recently used first
        self._available = anyio.Semaphore(len(desktops), fast_acquire=True)
        self._timeout = timeout

    @asynccontextmanager
    async def lease(self, background: Background) -> AsyncIterator[Desktop]:
        """Hold a free desktop. One that can't be reached gives way to the next."""
        for others in reversed(range(max(1, len(self._free)))):
            async with self._take() as remote, AsyncExitStack() as stack:
                try:
                    desktop = await stack.enter_async_context(_connect(remote, background))
                except Unavailable as error:
                    if not others:
                        raise
                    logger.warning("%s", error)
                    continue
                yield desktop
                return

    @asynccontextmanager
    async def _take(self) -> AsyncIterator[RemoteDesktop]:
        try:
            self._available.acquire_nowait()
        except anyio.WouldBlock:
            await report_progress("Every desktop is in use. Waiting for one.")
            with anyio.move_on_after(self._timeout) as wait:
                await self._available.acquire()
            if wait.cancelled_caught:
                raise OverLimit(
                    f"Every desktop was still leased to another session after {self._timeout:g} s "
                    "(`lease_timeout`). Try again later."
                ) from None
        remote = self._free.pop(0)
        try:
            yield remote
        finally:
            self._free.append(remote)
            self._available.release()


@asynccontextmanager
async def _connect(remote: RemoteDesktop, background: Background) -> AsyncIterator[Desktop]:
    """Log in to a desktop's machine, start the helper if it has a `display`, and connect to VNC."""
    async with connect(remote) as connection, AsyncExitStack() as stack:
        import asyncssh

        helper = None
        try:
            if remote.display:
                # The watchdog ends the helper, and so its claim, even if the link goes silent.
                opening = open_watchdog(connection, remote, background)
                watchdog = await stack.enter_async_context(opening)
                await watchdog.run(HELPER_ARGV)
                helper = await stack.enter_async_context(open_helper(watchdog, background))
                await helper.call(service.attach, remote.display, remote.xauthority)
            stream = ChannelStream(*await connection.open_connection("localhost", remote.vnc_port))
            vnc = await stack.enter_async_context(open_vnc(stream, background, remote.vnc_password))
        except asyncssh.ChannelOpenError as error:
            cause = f"{error.reason}. Check `vnc_port`, and that sshd allows TCP forwarding."
        except DesktopLost as error:
            cause = f"{error.cause}."
        except (ToolError, asyncssh.Error, anyio.BrokenResourceError) as error:
            cause = str(error)
        else:
            with Desktop(vnc, helper) as desktop:
                yield desktop
            return
        raise Unavailable(f"Can't use the desktop on {remote}: {cause}")
