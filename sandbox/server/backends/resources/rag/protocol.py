"""Frames between the gateway and the engine: a JSON message, then raw attachments.

An attachment is a temporary file at both ends, so a large one is never whole in memory.
"""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Generic, TypeVar

import anyio
import msgspec
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec import Struct

from sandbox.owner import Owner
from sandbox.server.backends.resources.rag.settings import RagSettings
from sandbox.server.backends.resources.rag.types import Document, Mode, Where

_HEADER = struct.Struct(">II")  # the message's length, and the number of attachments
_LENGTH = struct.Struct(">I")
PIECE_BYTES = 2**18

Incoming = TypeVar("Incoming")

STREAM_ENDED = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Target(Struct):
    """A collection's name, and the owner and session that use it. The operator has no session."""

    collection: str
    owner: Owner
    session: str | None = None


class Open(Struct, tag=True):
    settings: RagSettings


class Index(Struct, tag=True):
    """Store documents, and files whose contents are the request's attachments."""

    target: Target
    documents: list[Document]
    paths: list[str]
    metadata: dict[str, Any]
    replace: bool  # whether files may take the place of other sessions' files


class FinishIndexing(Struct, tag=True):
    """A load is over: if it was large, bring the indexes up to date before answering."""

    target: Target


class Search(Struct, tag=True):
    target: Target
    queries: list[str]
    top_k: int
    mode: Mode
    where: Where | None
    per_document: int | None
    rerank: bool | None


class Get(Struct, tag=True):
    target: Target
    id: str
    offset: int
    limit: int


class Delete(Struct, tag=True):
    target: Target
    ids: list[str] | None
    where: Where | None


class Files(Struct, tag=True):
    """List the paths of the files that documents came from."""

    target: Target


class Drop(Struct, tag=True):
    target: Target


class Describe(Struct, tag=True):
    owner: Owner
    session: str


class Cancel(Struct, tag=True):
    """Stop the request that had the same id."""


Request = Open | Index | FinishIndexing | Search | Get | Delete | Files | Drop | Describe | Cancel


class Call(Struct):
    id: int
    request: Request


class Reply(Struct, omit_defaults=True):
    """The share of a call that is done, or else its end: an error, or a result."""

    id: int
    progress: float | None = None
    error: tuple[int, str] | None = None
    result: msgspec.Raw = msgspec.Raw(b"null")


def new_attachment() -> IO[bytes]:
    """An empty file, which moves from memory to disk when it outgrows one piece."""
    return SpooledTemporaryFile(PIECE_BYTES)


def size_of(attachment: IO[bytes]) -> int:
    """Also rewinds the file."""
    size = attachment.seek(0, os.SEEK_END)
    attachment.seek(0)
    return size


async def append(attachment: IO[bytes], piece: bytes) -> None:
    if attachment.tell() + len(piece) <= PIECE_BYTES:  # still in memory
        attachment.write(piece)
    else:
        await anyio.to_thread.run_sync(attachment.write, piece)
        await anyio.to_thread.run_sync(attachment.flush)  # so that a full disk shows here


class Wire(Generic[Incoming]):
    """One end of the connection. Many tasks may send; one receives."""

    def __init__(self, stream: ByteStream, incoming: type[Incoming]) -> None:
        self._stream = stream
        self._buffered = BufferedByteReceiveStream(stream)
        self._decoder = msgspec.json.Decoder(incoming)
        self._sending = anyio.Lock(fast_acquire=True)

    async def send(self, message: Call | Reply, attachments: Sequence[IO[bytes]] = ()) -> None:
        body = msgspec.json.encode(message)
        async with self._sending:
            # Half a frame would garble every later one. The other end never stops reading.
            with anyio.CancelScope(shield=True):
                await self._stream.send(_HEADER.pack(len(body), len(attachments)) + body)
                for attachment in attachments:
                    await self._send_attachment(attachment)

    async def receive(self) -> tuple[Incoming, list[IO[bytes]]]:
        """Raises one of `GONE` when the other end has."""
        read = self._buffered.receive_exactly
        length, count = _HEADER.unpack(await read(_HEADER.size))
        message = self._decoder.decode(await read(length))
        return message, [await self._receive_attachment() for _ in range(count)]

    async def _send_attachment(self, attachment: IO[bytes]) -> None:
        size = size_of(attachment)
        if size <= PIECE_BYTES:
            await self._stream.send(_LENGTH.pack(size) + attachment.read())
            return
        await self._stream.send(_LENGTH.pack(size))
        while piece := await anyio.to_thread.run_sync(attachment.read, PIECE_BYTES):
            await self._stream.send(piece)

    async def _receive_attachment(self) -> IO[bytes]:
        """If the disk is full, the attachment is returned closed, and the connection goes on."""
        [size] = _LENGTH.unpack(await self._buffered.receive_exactly(_LENGTH.size))
        attachment = new_attachment()
        for start in range(0, size, PIECE_BYTES):
            piece = await self._buffered.receive_exactly(min(PIECE_BYTES, size - start))
            if not attachment.closed:
                try:
                    await append(attachment, piece)
                except OSError:
                    with suppress(OSError):
                        attachment.close()
        return attachment
