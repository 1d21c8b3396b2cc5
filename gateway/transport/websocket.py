"""One client's WebSocket, as a line that carries frames."""

import asyncio
from typing import Protocol

import anyio
from websockets import ConnectionClosed, State
from websockets.asyncio.server import ServerConnection

from schemas.closing import client_ends_session

GOODBYE_SECONDS = 1
_FLUSH_BYTES = 64 * 1024


class FrameTransport(Protocol):
    async def receive_frame(self) -> bytes | None:
        """Return the client's next frame, or None when it has left for good."""

    async def send_frame(self, frame: bytes) -> None:
        """Deliver a frame, waiting while the client is slow. Does nothing once it has left."""


class WebSocket(ServerConnection):
    """Frames sent in one turn of the event loop leave in one write, as writes cost the most."""

    #: The client's IP address, which the transport forgets when it closes.
    peer = "0.0.0.0"
    _unflushed = 0
    _room: anyio.Event | None = None  # exists while the client is behind
    _doom: asyncio.TimerHandle | None = None

    @property
    def dropped(self) -> bool:
        """Whether it ended by accident, rather than by either side's decision."""
        received, sent = self.protocol.close_rcvd, self.protocol.close_sent
        if received and self.protocol.close_rcvd_then_sent:
            return not client_ends_session(received.code)
        return sent is None

    async def receive_frame(self) -> bytes | None:
        try:
            return await self.recv(decode=False)
        except ConnectionClosed:
            return None

    async def send_frame(self, frame: bytes) -> None:
        while self._room:
            await self._room.wait()
        if self.protocol.state is not State.OPEN:
            return
        self.protocol.send_text(frame)
        if not self._unflushed:
            self.loop.call_soon(self._flush)
        self._unflushed += len(frame)
        if self._unflushed >= _FLUSH_BYTES:
            self._flush()

    async def say_goodbye(self, code: int, reason: str) -> None:
        # Closing would wait for ever on a client that has stopped reading.
        with anyio.move_on_after(GOODBYE_SECONDS, shield=True):
            await self.close(code, reason)
        self.transport.abort()

    def _flush(self) -> None:
        self._unflushed = 0
        if not self.transport.is_closing() and (pieces := self.protocol.data_to_send()):
            self.transport.writelines(pieces)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if not transport.is_closing() and (address := transport.get_extra_info("peername")):
            self.peer = address[0]

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.protocol.close_expected() and not self._doom:
            # A client that says goodbye and then holds on to TCP must not keep its session.
            self._doom = self.loop.call_later(GOODBYE_SECONDS / 2, self.transport.abort)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._room = anyio.Event()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._wake_senders()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._wake_senders()

    def _wake_senders(self) -> None:
        if self._room:
            self._room.set()
            self._room = None
