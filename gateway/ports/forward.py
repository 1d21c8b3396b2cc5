"""Carrying one TCP connection to a box's port over a WebSocket, for `towline forward`.

Each binary message holds some of the connection's bytes, and an empty one ends its direction.
The client closes the socket when both directions have ended.
"""

import anyio
from anyio.abc import ByteStream
from websockets import CloseCode

from gateway.ports.previews import Previews
from gateway.sessions.live import LiveSession
from gateway.transport.http import Rejection
from gateway.transport.websocket import WebSocket
from sandbox.net.egress.streams import HALF_CLOSED_TIMEOUT, splice
from schemas.errors import ToolError


async def serve_forward(
    previews: Previews, live: LiveSession, port: int, socket: WebSocket
) -> None:
    stream, reason = _SocketStream(socket), "The connection was lost."
    try:
        with previews.connection_to(live), await live.session.box.connect(port) as channel:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(stream.cancel_when_closed, tasks.cancel_scope)
                await splice(stream, channel)
                if stream.has_sent_all:  # closing first could drop what the client has yet to read
                    await anyio.sleep(HALF_CLOSED_TIMEOUT)
                tasks.cancel_scope.cancel()
    except (ToolError, Rejection) as error:
        reason = str(error)
    await socket.close(CloseCode.INTERNAL_ERROR, reason)


class _SocketStream(ByteStream):
    """The bytes that a WebSocket carries."""

    def __init__(self, socket: WebSocket) -> None:
        self.has_sent_all = False
        self._socket = socket
        self._has_received_all = anyio.Event()

    async def cancel_when_closed(self, scope: anyio.CancelScope) -> None:
        await self._has_received_all.wait()
        await self._socket.connection.wait_for_eof()
        scope.cancel()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if data := await self._socket.receive_frame():
            return data
        self._has_received_all.set()
        raise anyio.BrokenResourceError if data is None else anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        await self._socket.send_bytes(item)

    async def send_eof(self) -> None:
        await self._socket.send_bytes(b"")
        self.has_sent_all = True

    async def aclose(self) -> None:
        self._socket.connection.abort()
