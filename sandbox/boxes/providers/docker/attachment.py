"""A container's standard streams, as the engine carries them on one socket."""

import struct

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox.boxes.errors import BoxLost
from sandbox.net.tail import Tail

_HEADER = struct.Struct(">BxxxI")  # which stream, and how many bytes follow
_STDOUT = 1


class Attachment(ByteStream):
    """A stream that sends to a container's stdin and receives its stdout."""

    def __init__(self, socket: ByteStream) -> None:
        self._socket = socket
        self._incoming = BufferedByteReceiveStream(socket)
        self._source = self._remaining = 0
        self.stderr = Tail()
        self._cause: str | None = None

    async def receive(self, max_bytes: int = 65536) -> bytes:
        try:
            return await self._receive_stdout(max_bytes)
        except (anyio.EndOfStream, anyio.IncompleteRead, anyio.ClosedResourceError):
            raise BoxLost(self._cause) if self._cause else anyio.EndOfStream from None

    async def end(self, cause: str) -> None:
        """Close the stream, so that `receive` raises BoxLost with this cause."""
        self._cause = cause
        await self.aclose()

    async def _receive_stdout(self, max_bytes: int) -> bytes:
        while True:
            while not self._remaining:
                header = await self._incoming.receive_exactly(_HEADER.size)
                self._source, self._remaining = _HEADER.unpack(header)
            data = await self._incoming.receive(min(max_bytes, self._remaining))
            self._remaining -= len(data)
            if self._source == _STDOUT:
                return data
            self.stderr.add(data)

    async def send(self, item: bytes) -> None:
        await self._socket.send(item)

    async def send_eof(self) -> None:
        await self._socket.send_eof()

    async def aclose(self) -> None:
        await self._socket.aclose()
