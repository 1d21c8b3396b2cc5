"""The protocol between the gateway and the engine: requests, replies and their framing.

A frame is a JSON message, then raw attachments. An attachment is a temporary file at both ends,
so a large one is never whole in memory.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any, Generic, TypeVar

import anyio
import msgspec
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec import Struct

from sandbox.owner import Owner

from .settings import RagSettings
from .types import Document, Mode, Where

_HEADER = struct.Struct(">II")  # the message's length, and the number of attachments
_LENGTH = struct.Struct(">I")
PIECE_BYTES = 2**18
NO_TEMP_SPACE = "the gateway's temporary folder (TMPDIR) is full or can't be written to"

Incoming = TypeVar("Incoming")

STREAM_ENDED = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Target(Struct):
    """A collection's name, and the owner and session that use it. The operator has no session."""

    collection: str
    owner: Owner
    session: str | None = None


class Open(Struct, tag=True):
    """Load the models and connect to the store. It is the first request."""

    settings: RagSettings
    reserve_mb: int


class Served(Struct):
    """How a URL was answered: from where, after any redirects, and with what Content-Type."""

    url: str
    media_type: str
    charset: str | None


class Index(Struct, tag=True):
    """Store documents, and files whose contents are the request's attachments."""

    target: Target
    documents: list[Document]
    paths: list[str]
    metadata: dict[str, Any]
    replace: bool  # whether files may take the place of other sessions' files
    served: dict[str, Served]  # for those of `paths` that are URLs


class FinishIndexing(Struct, tag=True):
    """An indexing job is over: if it was large, bring the indexes up to date before answering."""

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
    workspace: str | None = None  # the folder that stored paths are relative to


class Delete(Struct, tag=True):
    target: Target
    ids: list[str] | None
    where: Where | None
    workspace: str | None = None  # as for Get


class Files(Struct, tag=True):
    """List the paths of the files that documents came from."""

    target: Target


class Drop(Struct, tag=True):
    target: Target


class Describe(Struct, tag=True):
    owner: Owner
    session: str


class Export(Struct, tag=True):
    """Write a collection to a file, and say whether it exists."""

    target: Target
    path: str


class Import(Struct, tag=True):
    """Make a session's own collection from an exported one."""

    target: Target
    path: str


Request = (
    Open
    | Index
    | FinishIndexing
    | Search
    | Get
    | Delete
    | Files
    | Drop
    | Describe
    | Export
    | Import
)


class Call(Struct):
    """A request, or with None the cancellation of the one that had this id."""

    id: int
    request: Request | None


class Reply(Struct, omit_defaults=True):
    """A call's progress, from 0 to 1, or else its error or its result."""

    id: int
    progress: float | None = None
    error: tuple[int, str] | None = None
    result: msgspec.Raw = msgspec.Raw(b"null")


class TempFile(SpooledTemporaryFile[bytes]):
    """A temporary file, in memory until it outgrows one piece. A write that fails closes it."""

    def __init__(self) -> None:
        super().__init__(PIECE_BYTES)
        self.size = 0

    def add(self, piece: bytes) -> None:
        try:
            self.size += self.write(piece)
            self.flush()  # so that a full disk shows here
        except OSError:
            with suppress(OSError):  # closing flushes again
                self.close()
            raise OSError(NO_TEMP_SPACE) from None

    async def add_off_loop(self, piece: bytes) -> None:
        if self.size + len(piece) <= PIECE_BYTES:  # still in memory
            self.add(piece)
        else:
            await anyio.to_thread.run_sync(self.add, piece)


class Wire(Generic[Incoming]):
    """One end of the connection. Many tasks may send; one receives."""

    def __init__(self, stream: ByteStream, incoming: type[Incoming]) -> None:
        self._stream = stream
        self._buffered = BufferedByteReceiveStream(stream)
        self._decoder = msgspec.json.Decoder(incoming)
        self._sending = anyio.Lock(fast_acquire=True)

    async def send(self, message: Call | Reply, attachments: Sequence[TempFile] = ()) -> None:
        body = msgspec.json.encode(message)
        async with self._sending:
            # Half a frame would garble every later one. The other end never stops reading.
            with anyio.CancelScope(shield=True):
                await self._stream.send(_HEADER.pack(len(body), len(attachments)) + body)
                for attachment in attachments:
                    await self._send_attachment(attachment)

    async def receive(self) -> tuple[Incoming, list[TempFile]]:
        """The next message and its attachments. Raises one of `STREAM_ENDED` at the end."""
        read = self._buffered.receive_exactly
        length, count = _HEADER.unpack(await read(_HEADER.size))
        message = self._decoder.decode(await read(length))
        return message, [await self._receive_attachment() for _ in range(count)]

    async def _send_attachment(self, attachment: TempFile) -> None:
        attachment.seek(0)
        if attachment.size <= PIECE_BYTES:
            await self._stream.send(_LENGTH.pack(attachment.size) + attachment.read())
            return
        await self._stream.send(_LENGTH.pack(attachment.size))
        while piece := await anyio.to_thread.run_sync(attachment.read, PIECE_BYTES):
            await self._stream.send(piece)

    async def _receive_attachment(self) -> TempFile:
        """If the disk is full, the attachment is returned closed, and the connection goes on."""
        [size] = _LENGTH.unpack(await self._buffered.receive_exactly(_LENGTH.size))
        attachment = TempFile()
        for start in range(0, size, PIECE_BYTES):
            piece = await self._buffered.receive_exactly(min(PIECE_BYTES, size - start))
            if not attachment.closed:
                with suppress(OSError):
                    await attachment.add_off_loop(piece)
        return attachment
