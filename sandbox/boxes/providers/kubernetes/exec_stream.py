"""The standard streams of an `exec`, as Kubernetes carries them on one WebSocket."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from httpx2.websockets import AsyncWebSocketSession, HTTPXWSException
from wsproto.utilities import LocalProtocolError

from sandbox.boxes.errors import BoxLost
from sandbox.net.tail import Tail

#: Version 5 only adds a half-close, and has the API server translate every message.
SUBPROTOCOL = "v4.channel.k8s.io"

# The first byte of each message.
_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_LARGEST_MESSAGE = 256 * 1024
_HEARTBEAT_SECONDS = 20


class ExecStream(ByteStream):
    """A stream that sends to a command's stdin and receives its stdout."""

    def __init__(self, socket: AsyncWebSocketSession) -> None:
        #: Asked for the cause when the stream ends.
        self.explain: Callable[[], Awaitable[str | None]] | None = None
        self._socket = socket
        self._unread = b""
        self.stderr = Tail()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._unread:
            try:
                message = await self._socket.receive_bytes()
            except HTTPXWSException:
                cause = await self.explain() if self.explain and not self.stderr.data else None
                raise BoxLost(cause) if cause else anyio.EndOfStream from None
            if message.startswith(_STDOUT):
                self._unread = message[1:]
            elif message.startswith(_STDERR):
                self.stderr.add(message[1:])
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        for start in range(0, len(item) or 1, _LARGEST_MESSAGE):
            try:
                await self._socket.send_bytes(_STDIN + item[start : start + _LARGEST_MESSAGE])
            except (HTTPXWSException, LocalProtocolError) as error:
                raise anyio.BrokenResourceError from error

    async def keep_alive(self) -> None:
        """Send empty messages, as a runtime ends a stream that is idle for hours, pings or not."""
        with suppress(anyio.BrokenResourceError):
            while True:
                await anyio.sleep(_HEARTBEAT_SECONDS)
                await self.send(b"")

    async def send_eof(self) -> None:
        raise NotImplementedError("this subprotocol has no half-close")

    async def aclose(self) -> None:
        # With no closing handshake, which would wait for ever on a node that has gone.
        with anyio.CancelScope(shield=True):
            assert self._socket.response
            await self._socket.response.extensions["network_stream"].aclose()
