"""Calls into a box: many channels over the one stream to its supervisor, which is not trusted."""

import itertools
import marshal
from collections import deque
from collections.abc import Callable, Coroutine
from functools import cache, partial
from socket import socket
from typing import Any, Concatenate, Generic, ParamSpec, Self, cast

import anyio
import msgspec
from anyio.abc import ByteStream
from typing_extensions import TypeVar

from sandbox import in_box
from sandbox.boxes.bundle import bundle, compile_in_thread, with_imports
from sandbox.boxes.errors import BoxError, BoxLost
from sandbox.boxes.supervisor import main as supervisor
from sandbox.boxes.transports import SocketTransport, StreamTransport
from sandbox.concurrency.notifier import Notifier
from sandbox.in_box import wire
from sandbox.in_box.failures import KINDS, LONGEST_MESSAGE
from schemas.errors import OverLimit, ToolError

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", covariant=True, default=Any)

#: An in-box function that is given its end of the channel. It runs in the supervisor's loop.
AsyncFunction = Callable[Concatenate[in_box.Channel, P], Coroutine[Any, Any, T]]


class Channel(ByteStream, Generic[R]):
    """The gateway's end of a call into a box, whose result is an R.

    Closing it, which never waits, cancels the call. Use it in a `with` block. One task may send
    while another receives. Once the call has ended, `send` and `tell` raise BrokenResourceError.
    So does `receive` if it failed, while the other ways of reading raise the failure itself.
    """

    def __init__(self, link: "Link", number: int, result_type: type[R]) -> None:
        self._write = partial(link.post, number)
        self._link, self._number, self._result_type = link, number, result_type
        self._frames: deque[tuple[int, bytes]] = deque()
        self._result: bytes | None = None
        self._failure: Exception | None = None
        self._ended = False
        self._at_eof = False
        self._credit = self._window = wire.WINDOW  # what we may send, now and at most
        self._granted = wire.WINDOW  # what the box may send
        self._consumed = 0
        self._change = Notifier()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ended(self) -> bool:
        """Whether the call has ended. Frames may still be waiting to be read."""
        return self._ended

    @property
    def is_quiet(self) -> bool:
        """Whether the call still runs, and has sent nothing that is unread."""
        return not (self._ended or self._frames)

    def close(self) -> None:
        if not self._ended:
            self._write(wire.CLOSE, b"")
            self.abort(anyio.ClosedResourceError())
        self._frames.clear()

    async def aclose(self) -> None:
        self.close()

    def widen(self, window: int) -> None:
        """Let `send` get this many bytes ahead of the box, which the gateway may have to hold."""
        self._credit += window - self._window
        self._window = window

    async def send(self, item: bytes) -> None:
        for start in range(0, len(item), wire.CHUNK_BYTES):
            await self._send_frame(wire.DATA, item[start : start + wire.CHUNK_BYTES])

    async def send_eof(self) -> None:
        if not self._ended:
            self._write(wire.END, b"")

    async def tell(self, message: Any) -> None:
        """Send a plain value to the `on_message` of the box's end."""
        await self._send_frame(wire.MESSAGE, marshal.dumps(message, 4))

    async def next_frame(self) -> tuple[int, bytes] | None:
        """Return the next (kind, payload), or None once the function has returned."""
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
            raise BoxError("The function in the box sent no message where one was expected.")
        return decode(frame[1], shape)

    async def first_message(self, shape: type[T]) -> T:
        """Wait for the message that says the work has begun. Without it, close the channel."""
        try:
            return await self.message(shape)
        except BaseException:
            self.close()
            raise

    async def result(self) -> R:
        """Wait for the function to return, skipping what it streams."""
        while await self.next_frame():
            pass
        return decode(self._result or b"", self._result_type)

    def deliver(self, kind: int, payload: bytes) -> None:
        """Take a frame from the link. Raises BoxLost if it breaks the rules."""
        if wire.DATA <= kind <= wire.END:
            if self._granted <= 0:
                raise BoxLost("its supervisor sent more than it had room for")
            self._granted -= len(payload) + wire.FRAME_COST
            self._frames.append((kind, payload))
        elif kind == wire.CREDIT and len(payload) == 4:
            self._credit += int.from_bytes(payload, "big")
            if self._credit > self._window:
                raise BoxLost("its supervisor acknowledged more than was sent")
        elif kind == wire.RESULT:
            self._result = payload
            self._end()
        elif kind == wire.FAILURE:
            self.abort(self._link.failure(payload))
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
        self._link.channels.pop(self._number, None)


def decode(payload: bytes, shape: type[T]) -> T:
    """Read a message or result. One of another shape fails its call, and the box lives on."""
    try:
        value: T = _decoder(shape).decode(payload)  # type: ignore[arg-type]
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        cause = str(error)[:LONGEST_MESSAGE]
        raise BoxError(f"The box sent a value that isn't of the declared type: {cause}") from None
    return value


@cache
def _decoder(shape: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(shape)


@cache
def _result_type(function: Any) -> Any:
    """What a function is declared to return. Its other annotations need not resolve."""
    if function.__qualname__ != function.__name__ or function.__name__ == "<lambda>":
        raise TypeError(f"{function.__qualname__} must be at the top level of its module")
    declared = function.__annotations__.get("return", Any)
    return eval(declared, function.__globals__) if isinstance(declared, str) else declared


class Link:
    """The gateway's end of a box's stream.

    Args:
        explain_end: Says why the stream has ended, if the provider knows.
        explain_errno: Says which of the box's limits made its kernel refuse, if one did.
        main: The program to send, which must run `in_box.serve`. Unless it has been
            bundled before, this blocks.
        loaded: The modules that the other end has, if it runs `in_box.serve` already.
    """

    def __init__(
        self,
        stream: ByteStream | socket,
        explain_end: Callable[[], str | None] = lambda: None,
        explain_errno: Callable[[int | None], str | None] = lambda _: None,
        *,
        main: Callable[[], object] = supervisor.main,
        loaded: frozenset[str] = frozenset(),
    ) -> None:
        self._explain_end, self._explain_errno = explain_end, explain_errno
        #: The magic number of the box's Python, once it has said.
        self.magic = b""
        #: Why the link has ended, once it has.
        self.loss: str | None = None
        self.channels: dict[int, Channel] = {}
        self._numbers = itertools.count()
        self._parser = wire.Parser(wire.MAX_PAYLOAD)
        self._transport = (
            SocketTransport(stream, self._deliver)
            if isinstance(stream, socket)
            else StreamTransport(stream, self._deliver)
        )
        if not loaded:
            self._transport.write(bundle(main))
        self._sent = set(loaded or with_imports(main.__module__))

    def open(
        self, function: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Channel[T]:
        """Call an in-box function, sending along the modules that the box lacks for it.

        Unless it is the supervisor's own, await `compile_in_thread` first, or this may block.
        """
        if self.loss:
            raise BoxLost(self.loss)
        module, result_type = function.__module__, _result_type(function)
        needed = with_imports(module)
        missing = () if module in self._sent else needed.keys() - self._sent
        new = {name: needed[name].for_python(self.magic) for name in missing}
        call: Any = (new, module, function.__name__, args, kwargs)
        request = marshal.dumps(call, 4)
        self._sent.update(new)
        number = next(self._numbers) & 0xFFFFFFFF
        self.post(number, wire.OPEN, request)
        channel = self.channels[number] = Channel(self, number, result_type)
        return channel

    async def call(self, function: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call an in-box function for its result alone."""
        await compile_in_thread(function.__module__)
        with self.open(function, *args, **kwargs) as channel:
            return await channel.result()

    def failure(self, payload: bytes) -> ToolError:
        """The exception for what a function raised in the box."""
        try:
            kind, errno, message = decode(payload, tuple[str, int | None, str])
        except BoxError:
            raise BoxLost("its supervisor sent nonsense") from None
        message = message[:LONGEST_MESSAGE]
        if kind in KINDS:
            return KINDS[kind](message)
        limit = self._explain_errno(errno)
        return OverLimit(limit) if limit else BoxError(message, errno)

    async def run(self) -> None:
        """Carry frames until the stream ends or misbehaves. Then every open channel fails."""
        try:
            await self._transport.run()
            self.loss = self.loss or self._explain_end() or "its supervisor has gone"
        except* BoxLost as losses:  # a provider's stream may know why it ended
            self.loss = cast(BoxLost, losses.exceptions[0]).cause
        finally:
            self.loss = self.loss or "it was destroyed"
            for channel in list(self.channels.values()):
                channel.abort(BoxLost(self.loss))

    def _deliver(self, data: bytes) -> bool:
        try:
            for number, kind, payload in self._parser.feed(data):
                # A channel that we closed may still have frames on their way.
                if channel := self.channels.get(number):
                    channel.deliver(kind, payload)
        except BoxLost as error:
            self.loss = error.cause
        except ValueError as error:
            self.loss = f"its supervisor sent {error}"
        return self.loss is None

    def post(self, number: int, kind: int, payload: bytes) -> None:
        self._transport.write(wire.header(number, kind, len(payload)) + payload)
