"""Carries bytes both ways between two streams."""

from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from sandbox.net.egress.http_peer import STREAM_ERRORS

HALF_CLOSED_TIMEOUT = 300


async def splice(one: ByteStream, other: ByteStream) -> None:
    """Return when both directions have ended, or either stream breaks.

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
                    break  # the sink's last words may still be on their way back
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
