"""Feeds files and documents to the engine a batch at a time, for rag:index and `towline index`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct

from sandbox.server.backends.resources.rag.client import Engine
from sandbox.server.backends.resources.rag.messages import (
    Document,
    Index,
    Indexed,
    Settle,
    Skipped,
    Target,
)
from sandbox.server.backends.resources.rag.settings import MAX_FILE_BYTES

# Small files share a commit, and the gateway holds little of a corpus at any time.
_BATCH_BYTES = 2**20
_BATCH_FILES = 256


class File(Struct, array_like=True):
    """An entry of `walk`."""

    path: str
    size: int
    reason_to_skip: str


class Progress(Struct, omit_defaults=True):
    """`done` of `total` bytes of input are dealt with."""

    done: int
    total: int
    skipped: Skipped | None = None


class Load:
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
        self._done = self._total = 0

    async def run(
        self,
        documents: list[Document],
        files: Sequence[File],
        read: Callable[[str], Awaitable[bytes]],
    ) -> Indexed:
        """Index everything. `read` raises OSError for a file to be skipped."""
        too_large = f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB; split it"
        for file in files:
            if file.size > MAX_FILE_BYTES:
                file.reason_to_skip = too_large
        inline = sum(len(document.text) for document in documents)
        self._total = inline + sum(file.size for file in files if not file.reason_to_skip)

        # Even with no documents: a refusal should come before any file is read.
        await self._send(documents, {}, inline)
        batch: dict[str, bytes] = {}
        for file in files:
            if file.reason_to_skip:
                await self._skip(Skipped(file.path, file.reason_to_skip))
                continue
            try:
                batch[file.path] = await read(file.path)
            except OSError as error:
                await self._skip(Skipped(file.path, error.strerror or str(error)))
            self._total += len(batch.get(file.path, b"")) - file.size  # it may have changed
            if len(batch) == _BATCH_FILES or _size(batch) >= _BATCH_BYTES:
                await self._send([], batch, _size(batch))
                batch = {}
        if batch:
            await self._send([], batch, _size(batch))
        await self._engine.call(Settle(self._target), type(None))
        return self._result

    async def _skip(self, skipped: Skipped) -> None:
        self._result.skipped.append(skipped)
        await self._report(Progress(self._done, self._total, skipped))

    async def _send(self, documents: list[Document], files: dict[str, bytes], size: int) -> None:
        async def advance(share: float) -> None:
            await self._report(Progress(self._done + int(share * size), self._total))

        request = Index(self._target, documents, list(files), self._metadata, self._replace)
        indexed = await self._engine.call(request, Indexed, list(files.values()), advance)
        self._done += size
        self._result.documents += indexed.documents
        self._result.chunks += indexed.chunks
        self._result.replaced += indexed.replaced
        self._result.warnings += indexed.warnings
        for skipped in indexed.skipped:
            await self._skip(skipped)
        await advance(0)


def _size(batch: dict[str, bytes]) -> int:
    return sum(map(len, batch.values()))
