"""Many channels over the one stream to a supervisor."""

import itertools
import marshal
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from socket import socket
from types import TracebackType
from typing import Any, Self, TypeVar, cast

import anyio
import msgspec
from anyio.abc import ByteStream

from sandbox.boxes.errors import BoxError, BoxLost
from sandbox.boxes.supervisor import wire
from sandbox.boxes.transports import SocketCarrier, StreamCarrier
from sandbox.concurrency.notifier import Notifier
from schemas.errors import ToolError

T = TypeVar("T")


class _Failure(msgspec.Struct):
    errno: int | None
    message: str


class Channel(ByteStream):
    """Closing it, which never waits, stops the service. Use it in a `with` block.

    One task may send while another receives. Once the service has ended, `send` and `tell` raise
    BrokenResourceError. So does `receive` if it failed, while `next_frame`, `message` and `result`
    raise the failure itself.
    """

    def __init__(self, write: Callable[[int, bytes], None], forget: Callable[[], object]) -> None:
        self._write = write
        self._forget = forget
        self._frames: deque[tuple[int, bytes]] = deque()
        self._result: bytes | None = None
        self._failure: Exception | None = None
        self._ended = False
        self._at_eof = False
        self._credit = wire.WINDOW  # what we may send
        self._granted = wire.WINDOW  # what the box may send
        self._consumed = 0
        self._change = Notifier()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: type[BaseException] | None, __: BaseException | None, ___: TracebackType | None
    ) -> None:
        self.close()

    @property
    def ended(self) -> bool:
        """Whether the service has ended. Frames may still be waiting to be read."""
        return self._ended

    def close(self) -> None:
        if not self._ended:
            self._write(wire.CLOSE, b"")
            self.abort(anyio.ClosedResourceError())
        self._frames.clear()

    async def aclose(self) -> None:
        self.close()

    async def send(self, item: bytes) -> None:
        for start in range(0, len(item), wire.CHUNK_BYTES):
            await self._send_frame(wire.DATA, item[start : start + wire.CHUNK_BYTES])

    async def send_eof(self) -> None:
        if not self._ended:
            self._write(wire.END, b"")

    async def tell(self, message: Any) -> None:
        """Send a plain value to the service's `on_message`."""
        await self._send_frame(wire.MESSAGE, marshal.dumps(message, 4))

    async def next_frame(self) -> tuple[int, bytes] | None:
        """Return the next (kind, payload), or None once the service has returned."""
        while not self._frames:
            if self._failure:
                raise self._failure
            if self._ended:
                return None
            await self._change.wait()
        frame = self._frames.popleft()
        self._consumed += len(frame[1]) + wire.FRAME_COST
        if self._consumed >= wire.WINDOW // 2 and not self._ended:
            self._write(wire.CREDIT, self._consumed.to_bytes(4, "big"))
            self._granted += self._consumed
            self._consumed = 0
        return frame

    async def receive(self, max_bytes: int = wire.MAX_PAYLOAD) -> bytes:
        """Return the next bytes of DATA, skipping frames of other kinds."""
        try:
            while not self._at_eof and (frame := await self.next_frame()):
                kind, data = frame
                self._at_eof = kind == wire.END
                if kind == wire.DATA and data:
                    if len(data) > max_bytes:
                        self._frames.appendleft((kind, data[max_bytes:]))
                        self._consumed -= len(data) - max_bytes + wire.FRAME_COST
                    return data[:max_bytes]
        except ToolError as error:
            raise anyio.BrokenResourceError(str(error)) from error
        raise anyio.EndOfStream

    async def message(self, shape: type[T]) -> T:
        """Return the next frame, which must be a message of this shape."""
        frame = await self.next_frame()
        if frame is None or frame[0] != wire.MESSAGE:
            raise BoxLost("its supervisor spoke out of turn")
        return decode(frame[1], shape)

    async def result(self, shape: type[T]) -> T:
        """Wait for the service to return, skipping what it streams."""
        while await self.next_frame():
            pass
        return decode(self._result or b"", shape)

    def deliver(self, kind: int, payload: bytes) -> None:
        """Take a frame from the link. Raises BoxLost if it breaks the rules."""
        if wire.DATA <= kind <= wire.END:
            if self._granted <= 0:
                raise BoxLost("its supervisor sent more than it had room for")
            self._granted -= len(payload) + wire.FRAME_COST
            self._frames.append((kind, payload))
        elif kind == wire.CREDIT and len(payload) == 4:
            self._credit += int.from_bytes(payload, "big")
            if self._credit > wire.WINDOW:
                raise BoxLost("its supervisor acknowledged more than was sent")
        elif kind == wire.RESULT:
            self._result = payload
            self._end()
        elif kind == wire.FAILURE:
            failure = decode(payload, _Failure)
            self.abort(BoxError(failure.message, failure.errno))
        else:
            raise BoxLost("its supervisor sent a frame of no known kind")
        self._change.notify()

    def abort(self, failure: Exception) -> None:
        self._failure = failure
        self._end()
        self._change.notify()

    async def _send_frame(self, kind: int, payload: bytes) -> None:
        while self._credit <= 0 and not self._ended:
            await self._change.wait()
        if self._ended:
            raise anyio.BrokenResourceError from self._failure
        self._credit -= len(payload) + wire.FRAME_COST
        self._write(kind, payload)

    def _end(self) -> None:
        self._ended = True
        self._forget()


def decode(payload: bytes, shape: type[T]) -> T:
    """Read a message or result of the supervisor."""
    try:
        value: T = _decoder(shape).decode(payload)  # type: ignore[arg-type]
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise BoxLost(f"its supervisor sent nonsense ({error})") from None
    return value


@cache
def _decoder(shape: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(shape, strict=False)  # floats come as strings


class Link:
    """The gateway's end of a box's stream.

    Args:
        greeting: The first bytes to send.
        explain_end: Says why the stream has ended, if the provider knows.
    """

    def __init__(
        self,
        stream: ByteStream | socket,
        greeting: bytes = b"",
        explain_end: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._explain_end = explain_end
        #: Why the link has ended, once it has.
        self.loss: str | None = None
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count()
        self._parser = wire.Parser(wire.MAX_PAYLOAD)
        self._carrier = (
            SocketCarrier(stream, self._deliver)
            if isinstance(stream, socket)
            else StreamCarrier(stream, self._deliver)
        )
        self._carrier.write(greeting)

    def open(self, service: str, arguments: dict[str, Any]) -> Channel:
        if self.loss:
            raise BoxLost(self.loss)
        request = marshal.dumps((service, arguments), 4)
        number = next(self._numbers) & 0xFFFFFFFF
        self._post(number, wire.OPEN, request)
        channel = Channel(partial(self._post, number), partial(self._channels.pop, number, None))
        self._channels[number] = channel
        return channel

    async def run(self) -> None:
        """Carry frames until the stream ends or misbehaves. Then every open channel fails."""
        try:
            await self._carrier.run()
            self.loss = self.loss or self._explain_end() or "its supervisor has gone"
        except* BoxLost as losses:  # a provider's stream may know why it ended
            self.loss = cast(BoxLost, losses.exceptions[0]).cause
        finally:
            self.loss = self.loss or "it was destroyed"
            for channel in list(self._channels.values()):
                channel.abort(BoxLost(self.loss))

    def _deliver(self, data: bytes) -> bool:
        try:
            for number, kind, payload in self._parser.feed(data):
                # A channel that we closed may still have frames on their way.
                if channel := self._channels.get(number):
                    channel.deliver(kind, payload)
        except BoxLost as error:
            self.loss = error.cause
        except ValueError as error:
            self.loss = f"its supervisor sent {error}"
        return self.loss is None

    def _post(self, number: int, kind: int, payload: bytes) -> None:
        self._carrier.write(wire.header(number, kind, len(payload)) + payload)
