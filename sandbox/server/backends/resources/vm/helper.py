"""The gateway's end of the helper, whose code is in `in_box/`.

The helper is a supervisor of its own, and not part of the box's: it blocks on an X server that the
agent can stop, it ends with the desktop, and a desktop on another machine has no box.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import ParamSpec, TypeVar

import anyio
from anyio.abc import ByteStream

from sandbox.server.backends import (
    LOADER_ARGV,
    AsyncFunction,
    Background,
    BoxLost,
    Channel,
    Link,
    TimedOut,
    bundle,
)
from sandbox.server.backends.resources.vm.errors import DesktopLost
from sandbox.server.backends.resources.vm.in_box import service

P = ParamSpec("P")
T = TypeVar("T")

HELPER_ARGV = (*LOADER_ARGV, "towline-desktop")

_TIMEOUT = 150
_CLOSE_TIMEOUT = 2


class Helper:
    """Calls functions of `in_box.service`, as `Box.call` would. `open_helper` makes one."""

    def __init__(self, link: Link, stream: ByteStream) -> None:
        self._stream = stream
        self._link = link

    async def call(self, function: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            with anyio.fail_after(_TIMEOUT):
                return await self._link.call(function, *args, **kwargs)
        except TimeoutError:
            raise TimedOut(f"The desktop did not answer in {_TIMEOUT} s.") from None
        except BoxLost:
            if isinstance(self._stream, Channel) and self._stream.ended:
                await self._stream.result()  # raises BoxLost if the box itself has gone
            raise DesktopLost("its helper, which runs on python3, has ended or failed") from None


@asynccontextmanager
async def open_helper(stream: ByteStream, background: Background) -> AsyncIterator[Helper]:
    """Talk to a process that runs HELPER_ARGV. Leaving the block ends it and all it started."""
    await anyio.to_thread.run_sync(bundle, service.main)  # so that Link finds it cached
    link = Link(stream, main=service.main)
    running = background.start(link.run)
    try:
        yield Helper(link, stream)
    finally:
        with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
                await stream.send_eof()
            await running.wait()
        running.cancel()
