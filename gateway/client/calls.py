"""Matching the frames that arrive to the calls in flight."""

import asyncio
import math
from contextlib import suppress
from typing import Any

import msgspec

from gateway.client.errors import ConnectionLost, error_from
from gateway.client.line import Line
from gateway.client.stream import Event, Stream
from schemas.errors import InvalidParams, OverLimit
from schemas.rpc import ErrorBody, Request

#: With this much unread and nobody waiting, we stop reading, and so the producers pause.
PAUSE_BYTES = 4 * 1024 * 1024
#: A stream that goes unread while other calls are awaited is given up at this size.
MAX_BACKLOG_BYTES = 256 * 1024 * 1024
_DROP_CHECK_SECONDS = 0.2


class _Params(msgspec.Struct):
    """A `stream` event's. They are loosely typed, as a later gateway may send other methods."""

    id: Any = None
    type: Any = None
    data: Any = None


class _Incoming(msgspec.Struct):
    id: int | str | None = None
    result: Any = None
    error: ErrorBody | None = None
    method: str | None = None
    params: _Params | list[Any] | None = None


_decode = msgspec.json.Decoder(_Incoming).decode


class Calls:
    """A request's id is its place among the frames sent, so a response confirms all before it."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._streams: dict[object, Stream] = {}
        self._loss: ConnectionLost | None = None
        self._backlog_bytes = self._waiting = 0
        self._wanted = asyncio.Event()
        self._notifications: set[asyncio.Task[None]] = set()

    async def start(self, stream: Stream, method: str, params: dict[str, Any]) -> None:
        if self._loss:
            raise ConnectionLost(*self._loss.args)
        for name, value in params.items():
            if isinstance(value, float) and not math.isfinite(value):  # it would be sent as null
                raise InvalidParams(f"{name} is {value}, which JSON can't carry.")
        id = self._line.sent + 1
        frame = msgspec.json.encode(Request("2.0", method, params, id))
        stream.id, self._streams[id] = id, stream
        await self._line.send(frame)

    def cancel(self, stream: Stream) -> None:
        """Never waits, so that it works in a task that is being cancelled."""
        if self._streams.pop(stream.id, None):
            self.notify("call:cancel", {"id": stream.id})

    def notify(self, method: str, params: dict[str, Any]) -> None:
        """Send a request that gets no response. Never waits."""
        if not self._loss:
            frame = msgspec.json.encode(Request("2.0", method, params))
            task = asyncio.create_task(self._line.send(frame))
            self._notifications.add(task)
            task.add_done_callback(self._notifications.discard)

    def note_backlog(self, change: int) -> None:
        self._backlog_bytes += change
        self._wanted.set()

    def note_waiting(self, change: int) -> None:
        self._waiting += change
        self._wanted.set()

    async def read(self) -> None:
        """Deliver frames until the session ends or this is cancelled. Then all calls fail."""
        loss = ConnectionLost("The session was closed.")
        try:
            while True:
                while self._backlog_bytes > PAUSE_BYTES and not self._waiting:
                    if self._line.has_dropped:
                        break  # reading on is what resumes it
                    self._wanted.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_DROP_CHECK_SECONDS):
                            await self._wanted.wait()
                self._deliver(await self._line.receive())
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
            self._line.confirm(message.id)
            if stream := self._streams.pop(message.id, None):
                stream.end(message.result, error_from(message.error) if message.error else None)
        elif message.error:  # a frame that it couldn't read, so nobody can say whose call it was
            raise ConnectionLost(message.error.message)
