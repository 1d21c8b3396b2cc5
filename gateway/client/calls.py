"""Calls in flight: a `Stream` for each, and the `Dispatcher` that routes frames to them."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from typing import Any, Protocol

import msgspec

from .errors import Cancelled, ConnectionLost, InvalidParams, OverLimit, error_from

#: With this much unread and nobody waiting, we stop reading, and so the producers pause.
PAUSE_BYTES = 4 * 1024 * 1024
#: A stream that goes unread while other calls are awaited is given up at this size.
MAX_BACKLOG_BYTES = 256 * 1024 * 1024
_DROP_CHECK_SECONDS = 0.2


class _Params(msgspec.Struct):
    """A `stream` event's params, loosely typed, as a later gateway may send other methods."""

    id: Any = None
    type: Any = None
    data: Any = None


class _Error(msgspec.Struct):
    code: int
    message: str


class _Incoming(msgspec.Struct):
    id: int | str | None = None
    result: Any = None
    error: _Error | None = None
    method: str | None = None
    params: _Params | list[Any] | None = None


_encode = msgspec.json.encode
_decode = msgspec.json.Decoder(_Incoming).decode


class Event(msgspec.Struct, frozen=True):
    """Something that a call produced before its result, such as output."""

    type: str
    data: Any


class Stream:
    """One call in flight. Iterate over it for its events. Leaving it early cancels the call."""

    def __init__(self, dispatcher: Dispatcher, method: str, params: dict[str, Any]) -> None:
        self.id: int | None = None
        self.ended = False
        self.backlog_bytes = 0
        self._dispatcher = dispatcher
        self._request = (method, params)
        self._events: deque[tuple[Event, int]] | None = deque()  # None once nobody wants them
        self._result: Any = None
        self._error: BaseException | None = None
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Stream:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    async def __aiter__(self) -> AsyncIterator[Event]:
        try:
            while event := await self.next_event():
                yield event
        finally:
            self.cancel()

    async def start(self) -> None:
        """Send the request, if that hasn't been done."""
        if self.id is None and not self.ended:
            try:
                await self._dispatcher.start(self, *self._request)
            except BaseException:
                self.cancel()
                raise

    async def next_event(self) -> Event | None:
        """Return the next event, or None after the last. Raises the call's error at the end."""
        await self.start()
        while not self._events and not self.ended:
            await self._wait_for_change()
        if self._events:
            event, size = self._events.popleft()
            self.backlog_bytes -= size
            self._dispatcher.add_backlog(-size)
            return event
        if self._error:
            raise self._error
        return None

    async def next_events(self) -> list[Event]:
        """As `next_event`, but with all the others that have arrived."""
        events = []
        while event := await self.next_event():
            events.append(event)
            if not self._events:
                break
        return events

    async def result(self) -> Any:
        """Wait for the result, dropping events that are still unread."""
        self._drop_events()
        try:
            await self.next_event()
        finally:
            self.cancel()
        return self._result

    def cancel(self) -> None:
        """Stop the call, if it still runs."""
        self._drop_events()
        if not self.ended:
            self._dispatcher.cancel(self)
            self.end(None, Cancelled("The call was cancelled."))

    def add(self, event: Event, size: int) -> None:
        if self._events is not None:
            self._events.append((event, size))
            self.backlog_bytes += size
            self._dispatcher.add_backlog(size)
            self._changed.set()

    def end(self, result: object, error: BaseException | None) -> None:
        self.ended, self._result, self._error = True, result, error
        self._changed.set()

    def _drop_events(self) -> None:
        self._dispatcher.add_backlog(-self.backlog_bytes)
        self._events, self.backlog_bytes = None, 0

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        self._dispatcher.add_waiters(1)
        try:
            await self._changed.wait()
        finally:
            self._dispatcher.add_waiters(-1)


class Transport(Protocol):
    """What a dispatcher needs of a `FrameTransport`."""

    sent: int

    @property
    def has_dropped(self) -> bool: ...
    async def send(self, frame: bytes) -> None: ...
    async def receive(self) -> bytes: ...
    def confirm(self, count: int) -> None: ...


class Dispatcher:
    """Sends a session's requests, and routes each frame that arrives to its call."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._streams: dict[object, Stream] = {}
        self._loss: ConnectionLost | None = None
        self._backlog_bytes = self._waiting = 0
        self._wanted = asyncio.Event()
        self._notifications: set[asyncio.Task[None]] = set()

    def call(self, method: str, /, **params: Any) -> Awaitable[Any]:
        return Stream(self, method, params).result()

    async def start(self, stream: Stream, method: str, params: dict[str, Any]) -> None:
        if self._loss:
            raise ConnectionLost(*self._loss.args)
        for name, value in params.items():
            if isinstance(value, float) and not math.isfinite(value):  # it would be sent as null
                raise InvalidParams(f"{name} is {value}, which JSON can't carry.")
        id = self._transport.sent + 1  # so that a response confirms every frame before it
        frame = _encode({"jsonrpc": "2.0", "method": method, "params": params, "id": id})
        stream.id, self._streams[id] = id, stream
        await self._transport.send(frame)

    def cancel(self, stream: Stream) -> None:
        """Cancel a call. Never waits, so that it works in a task that is being cancelled."""
        if self._streams.pop(stream.id, None):
            self.notify("call:cancel", {"id": stream.id})

    def notify(self, method: str, params: dict[str, Any]) -> None:
        """Send a request that gets no response. Never waits."""
        if not self._loss:
            frame = _encode({"jsonrpc": "2.0", "method": method, "params": params})
            task = asyncio.create_task(self._transport.send(frame))
            self._notifications.add(task)
            task.add_done_callback(self._notifications.discard)

    def add_backlog(self, change: int) -> None:
        self._backlog_bytes += change
        self._wanted.set()

    def add_waiters(self, change: int) -> None:
        self._waiting += change
        self._wanted.set()

    async def read(self) -> None:
        """Deliver frames until the session ends or this is cancelled. Then all calls fail."""
        loop, loss = asyncio.get_running_loop(), ConnectionLost("The session was closed.")
        try:
            while True:
                while self._backlog_bytes > PAUSE_BYTES and not self._waiting:
                    if self._transport.has_dropped:
                        break  # reading on is what resumes it
                    self._wanted.clear()
                    timer = loop.call_later(_DROP_CHECK_SECONDS, self._wanted.set)
                    await self._wanted.wait()
                    timer.cancel()
                self._deliver(await self._transport.receive())
        except ConnectionLost as error:
            loss = error
        except msgspec.DecodeError as error:
            loss = ConnectionLost(f"The server is no Towline gateway: {error}")
        finally:
            self._loss = loss
            while self._streams:
                self._streams.popitem()[1].end(None, ConnectionLost(*loss.args))

    def _deliver(self, frame: bytes) -> None:
        message = _decode(frame)
        if message.method:
            event = message.params
            if message.method != "stream" or not isinstance(event, _Params):
                return
            if stream := self._streams.get(event.id):
                stream.add(Event(event.type, event.data), len(frame))
                if stream.backlog_bytes > MAX_BACKLOG_BYTES:
                    self.cancel(stream)
                    stream.end(None, OverLimit(f"{MAX_BACKLOG_BYTES} bytes of events went unread."))
        elif isinstance(message.id, int):
            self._transport.confirm(message.id)
            if stream := self._streams.pop(message.id, None):
                error = message.error
                stream.end(message.result, error_from(error.code, error.message) if error else None)
        elif message.error:  # a frame that it couldn't read, so nobody can say whose call it was
            raise ConnectionLost(message.error.message)
