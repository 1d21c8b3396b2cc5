"""Moving a link's bytes. Writing never waits, so a cancelled caller can't leave half a frame.

What is queued stays small, because each channel's window bounds what it may add.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import anyio
from anyio.abc import ByteStream

from sandbox.concurrency.notifier import Notifier

#: Takes the next bytes, and returns whether to go on.
Deliver = Callable[[bytes], bool]

_READ_BYTES = 512 * 1024
_ENDINGS = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class StreamTransport:
    """A transport over any stream: one task reads it, and one writes."""

    def __init__(self, stream: ByteStream, deliver: Deliver) -> None:
        self._stream = stream
        self._deliver = deliver
        self._outbox: list[bytes] = []
        self._posted = Notifier()

    def write(self, data: bytes) -> None:
        self._outbox.append(data)
        self._posted.notify()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_writing)
            with suppress(*_ENDINGS):
                while self._deliver(await self._stream.receive(_READ_BYTES)):
                    pass
            tasks.cancel_scope.cancel()

    async def _keep_writing(self) -> None:
        with suppress(*_ENDINGS):  # the reader meets the end too, after the box's last bytes
            while True:
                while data := b"".join(self._outbox):
                    self._outbox.clear()
                    await self._stream.send(data)
                await self._posted.wait()


class SocketTransport(asyncio.Protocol):
    """A transport over a Unix socket. The event loop calls it, which saves task switches."""

    def __init__(self, connection: socket.socket, deliver: Deliver) -> None:
        self._socket = connection
        self._deliver = deliver
        self._early: list[bytes] = []
        self._transport: asyncio.Transport | None = None
        self._lost = anyio.Event()

    def write(self, data: bytes) -> None:
        if self._transport is None:
            self._early.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    async def run(self) -> None:
        with anyio.CancelScope(shield=True):
            loop = asyncio.get_running_loop()
            transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)
        try:
            await self._lost.wait()
        finally:
            transport.abort()
            with anyio.CancelScope(shield=True):
                await self._lost.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        while self._early:
            self.write(self._early.pop(0))

    def data_received(self, data: bytes) -> None:
        if not self._deliver(data):
            self.eof_received()

    def eof_received(self) -> None:
        if self._transport:
            self._transport.abort()  # closing would wait for a box that may never read again

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set()
