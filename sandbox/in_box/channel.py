"""The box's end of a call from the gateway."""

from __future__ import annotations

import marshal
import os
import select

from . import failures, loop, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_outbox: list[bytes] = []


def write_frame(channel: int, kind: int, payload: bytes = b"") -> None:
    _outbox.extend((wire.header(channel, kind, len(payload)), payload))


def flush(fd: int) -> None:
    """Send a round's frames in one write, so that the gateway wakes once for all of them.

    Blocking is safe: the gateway always reads, as it has granted room for all that we send.
    """
    rest = memoryview(b"".join(_outbox))
    _outbox.clear()
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError:
            return  # the gateway is gone, which the reading side is about to learn


class Channel:
    """Carries bytes and messages both ways while a call lasts. Closing it cancels the call."""

    def __init__(self, number: int) -> None:
        self.closed = False
        #: Called with each message from the gateway, ahead of any data still unread.
        self.on_message: Callable[[Any], object] | None = None
        self._number = number
        #: The function that the gateway called before this one, in the whole box.
        self.previous_function: object = None
        self._credit = wire.WINDOW
        self._consumed = 0
        self._inbox: list[bytes] = []
        self._ended = False
        self._tasks: list[loop.Task] = []

    def start(self, task: loop.Task) -> None:
        """Run a task for as long as the channel is open. If it raises, the call fails."""

        async def guarded() -> None:
            try:
                await task
            except (Exception, SystemExit) as error:
                self.fail(error)

        running = guarded()
        self._tasks.append(running)
        loop.start(running)
        if self.closed:
            loop.cancel(running)

    def has_room(self) -> bool:
        return self._credit > 0 or self.closed

    def send_now(self, data: bytes, kind: int = wire.DATA) -> None:
        """Send one frame, of MAX_PAYLOAD bytes at most. Only call this when `has_room()`."""
        if not self.closed:
            self._credit -= len(data) + wire.FRAME_COST
            write_frame(self._number, kind, data)

    async def send(self, data: bytes, kind: int = wire.DATA) -> None:
        """Send bytes, waiting while the gateway's client is slow. Over 1 MiB come in pieces."""
        if not isinstance(data, (bytes, bytearray)):
            raise TypeError(f"send takes bytes, not {type(data).__name__}")
        for start in range(0, len(data) or 1, wire.MAX_PAYLOAD):
            while not self.has_room():
                await loop.wait(self.has_room)
            self.send_now(data[start : start + wire.MAX_PAYLOAD], kind)

    async def tell(self, message: object) -> None:
        """Send a plain value or a Record, which the gateway reads with `message`."""
        await self.send(wire.pack(message), wire.MESSAGE)

    async def receive(self) -> bytes:
        """Return the gateway's next bytes, or b"" when it has no more."""
        while not self._inbox:
            if self._ended:
                return b""
            await loop.wait(lambda: self._inbox or self._ended)
        data = self._inbox.pop(0)
        self._consume(data)
        return data

    async def copy_from(self, fd: int) -> None:
        """Send all that a non-blocking descriptor yields."""
        while True:
            await loop.wait(read=[fd])
            data = loop.read_now(fd, wire.CHUNK_BYTES)
            if data == b"":
                return
            if data:
                await self.send(data)

    async def send_remains(self, fd: int, kind: int) -> bool:
        """Send what a pipe holds now, and say whether it was found at its end instead.

        One read only, as whatever else has the pipe open may never stop writing.
        """
        data = loop.read_now(fd, wire.MAX_PAYLOAD)
        if data:
            await self.send(data, kind)
        return data == b""

    async def copy_to(self, fd: int) -> None:
        """Write all that the gateway sends. Once nobody reads it, it is dropped."""
        while data := await self.receive():
            try:  # noqa: SIM105 (contextlib is a heavy import)
                await loop.write_all(fd, data)
            except OSError:
                pass

    def deliver(self, kind: int, payload: bytes) -> None:
        """Take a frame from the gateway."""
        if kind == wire.DATA:
            self._inbox.append(payload)
        elif kind == wire.CREDIT:
            self._credit += int.from_bytes(payload, "big")
        elif kind == wire.MESSAGE:
            self._consume(payload)
            try:
                if self.on_message:
                    self.on_message(marshal.loads(payload))
            except Exception as error:
                self.fail(error)
        elif kind == wire.END:
            self._ended = True
        elif kind == wire.CLOSE:
            self._close()

    def finish(self, result: object) -> None:
        """End the call with a result, as returning from its function does."""
        self.close_with(wire.RESULT, wire.pack(result))

    def fail(self, error: BaseException) -> None:
        """End the call with an error, as raising from its function does."""
        self.close_with(wire.FAILURE, wire.pack(failures.describe(error)))

    def close_with(self, kind: int, payload: bytes) -> None:
        if not self.closed:
            write_frame(self._number, kind, payload)
            self._close()

    def _consume(self, payload: bytes) -> None:
        self._consumed += len(payload) + wire.FRAME_COST
        if self._consumed >= wire.WINDOW // 2:
            write_frame(self._number, wire.CREDIT, self._consumed.to_bytes(4, "big"))
            self._consumed = 0

    def _close(self) -> None:
        self.closed = True
        channels.pop(self._number, None)
        while self._tasks:
            loop.cancel(self._tasks.pop())


channels: dict[int, Channel] = {}
