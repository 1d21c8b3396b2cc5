"""The standard streams of an `exec`, as Kubernetes carries them on one WebSocket."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from httpx2.websockets import AsyncWebSocketSession, HTTPXWSException
from wsproto.utilities import LocalProtocolError

from sandbox.boxes.errors import BoxLost

#: Version 5 only adds a half-close, and has the API server translate every message.
SUBPROTOCOL = "v4.channel.k8s.io"

# The first byte of each message.
_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_LARGEST_MESSAGE = 256 * 1024
_KEPT_BYTES = 2000
_HEARTBEAT_SECONDS = 20


class ExecStream(ByteStream):
    """Sends to stdin and receives stdout. The end of stderr is kept, to explain a failed start."""

    def __init__(self, socket: AsyncWebSocketSession) -> None:
        #: Asked for the cause when the stream ends.
        self.explain: Callable[[], Awaitable[str | None]] | None = None
        self._socket = socket
        self._unread = self._stderr = b""

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._unread:
            try:
                message = await self._socket.receive_bytes()
            except HTTPXWSException:
                cause = await self.explain() if self.explain and not self._stderr else None
                raise BoxLost(cause) if cause else anyio.EndOfStream from None
            if message.startswith(_STDOUT):
                self._unread = message[1:]
            elif message.startswith(_STDERR):
                self._stderr = (self._stderr + message[1:])[-_KEPT_BYTES:]
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        for start in range(0, len(item) or 1, _LARGEST_MESSAGE):
            try:
                await self._socket.send_bytes(_STDIN + item[start : start + _LARGEST_MESSAGE])
            except (HTTPXWSException, LocalProtocolError) as error:
                raise anyio.BrokenResourceError from error

    async def keep_alive(self) -> None:
        """A container runtime ends a stream that has been idle for hours. Pings don't count."""
        with suppress(anyio.BrokenResourceError):
            while True:
                await anyio.sleep(_HEARTBEAT_SECONDS)
                await self.send(b"")

    async def startup_error(self) -> str:
        return self._stderr.decode(errors="replace").strip()

    async def send_eof(self) -> None:
        raise NotImplementedError("this subprotocol has no half-close")

    async def aclose(self) -> None:
        # With no closing handshake, which would wait for ever on a node that has gone.
        with anyio.CancelScope(shield=True):
            await self._socket.stream.aclose()
