"""A client's TCP or TLS connection, with back-pressure in both directions."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import cast

from sandbox.concurrency.notifier import Notifier

#: Reading pauses while this much waits in the inbox.
_MAX_INBOX_BYTES = 1024 * 1024
#: What Python needs to keep an item, so that empty ones count too.
_ITEM_OVERHEAD = 64
#: The client is behind while this much waits for room in the kernel's buffer.
_MAX_UNSENT_BYTES = 32 * 1024


class Connection(asyncio.Protocol):
    """An inbox that one task reads, and a way to write.

    The inbox holds bytes as they arrived. After `divert`, it holds what a parser makes of them.
    """

    transport: asyncio.Transport

    def __init__(self, on_open: Callable[["Connection"], object]) -> None:
        #: The client's IP address, which the transport forgets when it closes.
        self.peer = "0.0.0.0"
        #: Whether writers should wait for the client to read.
        self.behind = False
        self._on_open = on_open
        self._on_data: Callable[[bytes], None] = self.deliver
        self._on_eof: Callable[[], None] | None = None
        self._inbox: deque[bytes] = deque()
        self._inbox_bytes = 0
        self._reader: asyncio.Future[None] | None = None  # cheaper than an event, for every frame
        self._paused = self._eof = self._closed = False
        self._abort_timer: asyncio.TimerHandle | None = None
        self._change = Notifier()

    async def receive(self) -> bytes | None:
        """Return the next item of the inbox, or None once the client will send no more."""
        while not self._inbox:
            if self._eof:
                return None
            self._resume_reading()
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        item = self._inbox.popleft()
        self._inbox_bytes -= len(item) + _ITEM_OVERHEAD
        return item

    def deliver(self, item: bytes) -> None:
        """Add an item to the inbox."""
        self._inbox.append(item)
        self._inbox_bytes += len(item) + _ITEM_OVERHEAD
        is_full = self._inbox_bytes > _MAX_INBOX_BYTES
        if is_full and not self._paused and not self.transport.is_closing():
            self._paused = True
            self.transport.pause_reading()
        self._wake_reader()

    def divert(self, on_data: Callable[[bytes], None], on_eof: Callable[[], None]) -> None:
        """Give a parser the unread bytes and all later ones. It may `deliver` its results."""
        self._on_data, self._on_eof = on_data, on_eof
        unread = b"".join(self._inbox)
        self.clear_inbox()
        on_data(unread)
        if self._eof:
            on_eof()

    def unread(self, data: bytes) -> None:
        """Put bytes back at the front of the inbox."""
        self._inbox.appendleft(data)
        self._inbox_bytes += len(data) + _ITEM_OVERHEAD

    def clear_inbox(self) -> None:
        self._inbox.clear()
        self._inbox_bytes = 0
        self._resume_reading()

    def write(self, pieces: list[bytes]) -> None:
        """Send without waiting, in one system call. Does nothing once the client has gone."""
        if not self.transport.is_closing():
            self.transport.writelines(pieces)

    async def drain(self) -> None:
        """Wait until the client has caught up, or gone."""
        while self.behind:
            await self._change.wait()

    def close(self, timeout: float) -> None:
        """Send what is buffered and then EOF. The client has `timeout` seconds to close its side.

        Until then its bytes are read and dropped. Closing with some unread would reset the
        connection, which can destroy our last message before the client has seen it.
        """
        if self._closed or self._abort_timer:
            return
        self._abort_timer = asyncio.get_running_loop().call_later(timeout, self.abort)
        self._resume_reading()
        if self._eof or self.transport.is_closing() or not self.transport.can_write_eof():
            self.transport.close()
        else:
            self.transport.write_eof()

    def abort(self) -> None:
        """Close at once, dropping what is buffered."""
        if not self._closed:
            self.transport.abort()

    async def wait_for_eof(self) -> None:
        """Wait until the client will send no more, which is how an HTTP client leaves."""
        while not self._eof:
            await self._change.wait()

    async def wait_closed(self) -> None:
        while not self._closed:
            await self._change.wait()

    def _resume_reading(self) -> None:
        if self._paused and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _end_input(self) -> None:
        self._eof = True
        self._wake_reader()
        self._change.notify()
        if self._on_eof:
            self._on_eof()

    # The event loop calls the rest.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
        if not transport.is_closing() and (address := transport.get_extra_info("peername")):
            self.peer = address[0]
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        if not self._abort_timer:
            self._on_data(data)

    def eof_received(self) -> bool:
        """Return whether to stay open for writing, as a client may still await its response."""
        self._end_input()
        return not self._abort_timer and self.transport.can_write_eof()

    def pause_writing(self) -> None:
        self.behind = True

    def resume_writing(self) -> None:
        self.behind = False
        self._change.notify()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._end_input()
        self.resume_writing()
        if self._abort_timer:
            self._abort_timer.cancel()
