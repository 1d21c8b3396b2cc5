"""Feeds files and documents to the engine a batch at a time, for rag:index and `towline index`."""

import gzip
import io
import time
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

import anyio
from msgspec import Struct

from sandbox.content.documents.packed import GZIP_MAGIC

from .client import Engine
from .protocol import PIECE_BYTES, FinishIndexing, Index, Served, Target, TempFile
from .settings import MAX_FILE_BYTES
from .types import Document, Indexed, Skipped

#: Yields the pieces of the file at a path, or raises OSError for a file to be skipped. For a URL,
#: it first yields how that was answered.
Read = Callable[[str], AsyncGenerator[bytes | Served, None]]

# Small files share a commit, and the gateway holds little of a corpus at any time.
_BATCH_BYTES = 2**20
_BATCH_FILES = 256
_MAX_UNPACKING_SECONDS = 10  # of CPU time
TOO_LARGE = f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB; split it"


class File(Struct, array_like=True):
    """A file to index or to skip, as `corpus.walk` lists it."""

    path: str
    size: int
    reason_to_skip: str


class Progress(Struct, omit_defaults=True):
    """A progress event: `done` of `total` bytes of input have been dealt with."""

    done: int
    total: int
    skipped: Skipped | None = None


class IndexJob:
    """One run of indexing into one collection."""

    def __init__(
        self,
        engine: Engine,
        target: Target,
        metadata: dict[str, Any],
        report: Callable[[Progress], Awaitable[None]],
        *,
        replace: bool,
    ) -> None:
        self._engine = engine
        self._target = target
        self._metadata = metadata
        self._report = report
        self._replace = replace
        self._result = Indexed()
        self._served: dict[str, Served] = {}
        self._done = self._total = 0
        self._reported: int | None = None

    async def run(self, documents: list[Document], files: Sequence[File], read: Read) -> Indexed:
        """Index everything, and return what was stored and what was skipped."""
        for file in files:
            if file.size > MAX_FILE_BYTES:
                file.reason_to_skip = TOO_LARGE
        inline = sum(len(document.text) for document in documents)
        self._total = inline + sum(file.size for file in files if not file.reason_to_skip)

        # Even with no documents: a refusal should come before any file is read.
        await self._send(documents, {}, inline)
        batch: dict[str, TempFile] = {}
        try:
            await self._send_files(files, read, batch)
        finally:
            _close(batch)
        await self._engine.call(FinishIndexing(self._target), type(None))
        return self._result

    async def _send_files(
        self, files: Sequence[File], read: Read, batch: dict[str, TempFile]
    ) -> None:
        listed = 0  # the batch's share of the total, which counts packed sizes
        for file in files:
            if file.reason_to_skip:
                await self._skip(Skipped(file.path, file.reason_to_skip))
                continue
            listed += file.size
            content = batch[file.path] = TempFile()
            try:
                if served := await _copy(read(file.path), content):
                    self._served[file.path] = served
                    listed += content.size  # which was unknown until now
                    self._total += content.size
                content.seek(0)
                if content.read(len(GZIP_MAGIC)) == GZIP_MAGIC:
                    with content:
                        unpacked = batch[file.path] = TempFile()
                        await anyio.to_thread.run_sync(_gunzip, content, unpacked)
            except OSError as error:
                batch.pop(file.path).close()
                await self._skip(Skipped(file.path, error.strerror or str(error)))
            if len(batch) == _BATCH_FILES or sum(f.size for f in batch.values()) >= _BATCH_BYTES:
                await self._send([], batch, listed)
                _close(batch)
                listed = 0
        if batch or listed:
            await self._send([], batch, listed)

    async def _skip(self, skipped: Skipped) -> None:
        self._result.skipped.append(skipped)
        await self._report(Progress(self._done, self._total, skipped))

    async def _send(self, documents: list[Document], files: dict[str, TempFile], size: int) -> None:
        async def advance(share: float) -> None:
            if (done := self._done + int(share * size)) != self._reported:
                self._reported = done
                await self._report(Progress(done, self._total))

        served = {path: self._served.pop(path) for path in files.keys() & self._served.keys()}
        request = Index(self._target, documents, list(files), self._metadata, self._replace, served)
        indexed = await self._engine.call(request, Indexed, list(files.values()), advance)
        await advance(1)
        self._done += size
        self._result.documents += indexed.documents
        self._result.chunks += indexed.chunks
        self._result.replaced += indexed.replaced
        self._result.warnings += indexed.warnings
        for skipped in indexed.skipped:
            await self._skip(skipped)


async def _copy(pieces: AsyncGenerator[bytes | Served, None], content: TempFile) -> Served | None:
    served = None
    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, Served):
                served = piece
            elif content.size + len(piece) > MAX_FILE_BYTES:  # it has grown since it was listed
                raise OSError(TOO_LARGE)
            else:
                await content.add_off_loop(piece)
    return served


class _PackedReader(io.BufferedIOBase):
    """A reader that enforces the time limit, as millions of empty gzip members yield no output."""

    def __init__(self, file: TempFile) -> None:
        self._file = file
        self._deadline = time.thread_time() + _MAX_UNPACKING_SECONDS

    def read(self, size: int | None = -1, /) -> bytes:
        anyio.from_thread.check_cancelled()
        if time.thread_time() > self._deadline:
            raise OSError(f"unpacking it takes over {_MAX_UNPACKING_SECONDS} s; compress it again")
        return self._file.read(-1 if size is None else size)


def _gunzip(packed: TempFile, unpacked: TempFile) -> None:
    packed.seek(0)
    try:
        with gzip.GzipFile(fileobj=_PackedReader(packed), mode="rb") as file:
            while piece := file.read(PIECE_BYTES):
                if unpacked.size + len(piece) > MAX_FILE_BYTES:
                    raise OSError(f"unpacked, it is {TOO_LARGE}")
                unpacked.add(piece)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise OSError("damaged gzip data") from None


def _close(batch: dict[str, TempFile]) -> None:
    while batch:
        batch.popitem()[1].close()
