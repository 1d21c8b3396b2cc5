"""Frames between the gateway and the engine: a JSON message, then raw attachments."""

import struct
from collections.abc import Sequence
from typing import Generic, TypeVar

import anyio
import msgspec
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandbox.server.backends.resources.rag.messages import Request

_HEADER = struct.Struct(">II")  # the message's length, and the number of attachments
_LENGTH = struct.Struct(">I")

Incoming = TypeVar("Incoming")

GONE = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Call(msgspec.Struct):
    id: int
    request: Request


class Reply(msgspec.Struct, omit_defaults=True):
    """The share of a call that is done, or else its end: an error, or a result."""

    id: int
    progress: float | None = None
    error: tuple[int, str] | None = None
    result: msgspec.Raw = msgspec.Raw(b"null")


class Wire(Generic[Incoming]):
    """One end of the connection. Many tasks may send; one receives."""

    def __init__(self, stream: ByteStream, incoming: type[Incoming]) -> None:
        self._stream = stream
        self._buffered = BufferedByteReceiveStream(stream)
        self._decoder = msgspec.json.Decoder(incoming)
        self._sending = anyio.Lock(fast_acquire=True)

    async def send(self, message: Call | Reply, attachments: Sequence[bytes] = ()) -> None:
        body = msgspec.json.encode(message)
        async with self._sending:
            # Half a frame would garble every later one. The other end never stops reading.
            with anyio.CancelScope(shield=True):
                await self._stream.send(_HEADER.pack(len(body), len(attachments)) + body)
                for attachment in attachments:
                    await self._stream.send(_LENGTH.pack(len(attachment)))
                    await self._stream.send(attachment)

    async def receive(self) -> tuple[Incoming, list[bytes]]:
        """Raises one of `GONE` when the other end has."""
        read = self._buffered.receive_exactly
        length, count = _HEADER.unpack(await read(_HEADER.size))
        message = self._decoder.decode(await read(length))
        return message, [
            await read(*_LENGTH.unpack(await read(_LENGTH.size))) for _ in range(count)
        ]
