"""Byte streams as the proxy uses them: speaking HTTP/1.1 on one, and splicing two together."""

from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream

MAX_HEAD_BYTES = 128 * 1024
STREAM_ERRORS = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


async def close_now(*streams: ByteStream) -> None:
    """Close every stream without waiting, even in a task that has been cancelled.

    None may be left to the garbage collector: under uvloop it closes the descriptor twice, and by
    the second time the number may be another session's.
    """
    with anyio.CancelScope(shield=True):
        for stream in streams:
            with suppress(*STREAM_ERRORS):
                await anyio.aclose_forcefully(stream)


class HttpPeer:
    """One end of an HTTP/1.1 connection, as h11 events. Whoever made the stream closes it."""

    def __init__(self, stream: ByteStream, our_role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(our_role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            try:
                await self.stream.send(data)
            except BaseException:
                self.http.send_failed()  # half a message may be out, so never reuse the stream
                raise

    async def receive(self) -> h11.Event:
        while not isinstance(event := self.http.next_event(), h11.Event):
            await self.read_ahead()
        return event

    async def read_ahead(self) -> bool:
        """Buffer the next bytes that arrive. Return False at the end of the stream."""
        try:
            data = await self.stream.receive()
        except anyio.EndOfStream:
            data = b""
        self.http.receive_data(data)
        return bool(data)

    @property
    def unread(self) -> bytes:
        """What has arrived beyond the last event."""
        return self.http.trailing_data[0]

    @property
    def reusable(self) -> bool:
        return self.http.our_state is h11.DONE and self.http.their_state is h11.DONE


HALF_CLOSED_TIMEOUT = 300


async def splice(one: ByteStream, other: ByteStream) -> None:
    """Copy bytes both ways, until both directions have ended or either stream breaks.

    An end that has finished sending looks just like one that has gone. So once a direction ends,
    the other has `HALF_CLOSED_TIMEOUT` seconds for each further piece.
    """
    half_closed = False

    def extend_deadline() -> None:
        group.cancel_scope.deadline = anyio.current_time() + HALF_CLOSED_TIMEOUT

    async def carry(source: ByteStream, sink: ByteStream) -> None:
        nonlocal half_closed
        try:
            async for data in source:
                try:
                    await sink.send(data)
                except STREAM_ERRORS:
                    break  # what the sink has already sent may still be arriving
                if half_closed:
                    extend_deadline()
        except STREAM_ERRORS:
            group.cancel_scope.cancel()
            return
        half_closed = True
        extend_deadline()
        with suppress(NotImplementedError, *STREAM_ERRORS):  # TLS can't close one direction
            await sink.send_eof()

    async with anyio.create_task_group() as group:
        group.start_soon(carry, one, other)
        group.start_soon(carry, other, one)
