"""A socket's stand-in, for a client that runs inside the gateway."""

from contextlib import suppress
from typing import Any

import anyio

from gateway.client import ConnectionLost, Stream
from gateway.client.calls import Dispatcher
from gateway.transport.websocket import FrameTransport

_GONE = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)
_BUFFERED_FRAMES = 4


class Pipe(FrameTransport):
    """Carries frames in memory, so that such a client meets every check and limit of a socket.

    The gateway serves it as a `ClientSocket`. Calls are made with `call` and `stream`, while
    `dispatcher.read` runs.
    """

    has_dropped = False

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.sent = 0
        self.dispatcher = Dispatcher(self)
        self.call = self.dispatcher.call
        self._to_gateway, self._requests = anyio.create_memory_object_stream[bytes]()
        self._to_client, self._responses = anyio.create_memory_object_stream[bytes](
            _BUFFERED_FRAMES
        )
        self._reason = ""

    # The gateway's end

    async def receive_frame(self) -> bytes | None:
        with suppress(*_GONE):
            return await self._requests.receive()
        return None

    async def send_frame(self, frame: bytes) -> None:
        with suppress(*_GONE):
            await self._to_client.send(frame)

    async def close(self, code: int, reason: str) -> None:
        self._reason = reason
        for stream in (self._to_gateway, self._requests, self._to_client):
            stream.close()

    # The client's end

    def stream(self, method: str, /, **params: Any) -> Stream:
        return Stream(self.dispatcher, method, params)

    def leave(self) -> None:
        """End the session, as closing a socket does."""
        self._to_gateway.close()

    async def send(self, frame: bytes) -> None:
        self.sent += 1
        with suppress(*_GONE):
            await self._to_gateway.send(frame)

    async def receive(self) -> bytes:
        with suppress(*_GONE):
            return await self._responses.receive()
        self._responses.close()
        raise ConnectionLost(self._reason or "The session was closed.")

    def confirm(self, count: int) -> None:
        """Nothing is lost on the way, so nothing is kept to be sent again."""
