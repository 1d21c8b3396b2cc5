"""Carries out an Index request, with only one commit's documents in memory at a time."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio

from sandbox.context import current_session_id
from sandbox.owner import Owner
from schemas.errors import OverLimit, ToolError

from ...protocol import NO_TEMP_SPACE, Index, TempFile
from ...settings import SESSION, RagSettings
from ...types import Indexed, Skipped
from ..models.embedder import Embedder
from ..storage import layout
from ..storage.collection import Collection
from ..storage.layout import ChunkedDocument
from ..storage.store import Location, Store
from .parser import BLANK, Parser, Source

Result = TypeVar("Result")
Report = Callable[[float], Awaitable[None]]

# A commit holds whole documents, until it has this many chunks or bytes.
_COMMIT_CHUNKS = 2_048
_COMMIT_BYTES = 8 * 2**20
_MAX_BLANKS_NAMED = 1_000  # in one request; more wouldn't fit in the result
_STEPS_PER_OWNER = 3
_CONFLICT = (
    "another session indexed a different file under this path. If yours is its new version, pass "
    "`replace: true`; to keep both, move yours to another path or use another collection"
)


@dataclass
class _Commit:
    documents: dict[str, ChunkedDocument] = field(default_factory=dict)
    blank_ids: list[str] = field(default_factory=list)
    chunks: int = 0
    size: int = 0
    share: float = 1  # of the request's input, up to this commit's end


class Indexer:
    """Stores documents, in steps: checking a file, or parsing, embedding and writing one commit.

    An owner runs only a few steps at a time, so that its many sessions can neither multiply the
    memory in use nor queue up in front of other owners.
    """

    def __init__(self, settings: RagSettings, store: Store, embedder: Embedder | None) -> None:
        self._settings = settings
        self._store = store
        self._embedder = embedder
        self._steps = WeakValueDictionary[Owner, anyio.Semaphore]()
        self._decoding = anyio.CapacityLimiter(1)

    async def index(self, request: Index, contents: list[TempFile], report: Report) -> Indexed:
        target, result = request.target, Indexed()
        # Document workers take turns by session, and none serves two of them.
        current_session_id.set(target.session or "operator")
        location = await self._store.locate_writable(target)
        existing = await self._store.find(location)
        if existing:
            existing.check_embedder(self._embedder)

        checkpoint = anyio.from_thread.check_cancelled
        with Parser(self._settings.chunk_bytes, request.metadata, checkpoint) as parser:
            sources = await self._check(parser, request, contents, result)
            digests = {s.path: s.digest for s in sources if s.path and s.digest}
            if not any(source.count for source in sources) and not (existing and digests):
                return result

            await self._store.check_disk(location, target.owner)
            collection = await self._store.find(location, create=layout.schema(self._embedder))
            assert collection is not None
            await self._store.record_size(location)
            collection.check_embedder(self._embedder)
            async with collection.claim(digests, target.session) as conflicts:
                # Every workspace may have a notes.md, so the same path may be another file.
                # A URL is the same for everyone.
                protected = set() if request.replace else conflicts - request.served.keys()
                refused = sorted(protected.intersection(s.path for s in sources if s.count))
                result.skipped += [Skipped(path, _CONFLICT) for path in refused]
                sources = [source for source in sources if source.path not in protected]
                if location.name == SESSION:
                    await self._check_room(collection, target.owner, sources)
                await self._store_all(collection, location, request, sources, result, report)
                await collection.prune({p: d for p, d in digests.items() if p not in protected})
        return result

    async def _check(
        self, parser: Parser, request: Index, contents: list[TempFile], result: Indexed
    ) -> list[Source]:
        """The inputs that can be read. The others are noted in `result`."""
        owner, sources = request.target.owner, []
        if request.documents:
            inline, blank_ids = await self._in_thread(owner, parser.inline, request.documents)
            sources.append(inline)
            result.skipped += [Skipped(id, BLANK) for id in blank_ids]
        for path, content in zip(request.paths, contents, strict=True):
            try:
                if content.closed:
                    raise OSError(NO_TEMP_SPACE)
                async with self._step(owner):
                    source = await parser.file(
                        path, content, request.served.get(path), self._decoding
                    )
            except (ToolError, OSError, RecursionError) as error:
                result.skipped.append(Skipped(path, str(error)))
                continue
            finally:
                content.close()
            if source.blank:
                result.skipped.append(Skipped(path, source.blank))
            result.warnings += source.warnings
            sources.append(source)
        return sources

    async def _store_all(
        self,
        collection: Collection,
        location: Location,
        request: Index,
        sources: list[Source],
        result: Indexed,
        report: Report,
    ) -> None:
        async def advance(commit: _Commit, chunks: int) -> None:
            await report(done + (commit.share - done) * chunks / commit.chunks)

        commits = _commits(sources, request.target.session)
        done, blanks = 0.0, 0
        while done < 1:
            async with self._step(request.target.owner):
                commit = await anyio.to_thread.run_sync(commits.__next__)
                if commit.documents:
                    if done:
                        await self._store.check_disk(location, request.target.owner)
                    put = partial(collection.put, commit.documents.values(), self._embedder)
                    try:
                        result.replaced += await put(partial(advance, commit))
                    finally:
                        await self._store.record_size(location)
            result.documents += len(commit.documents)
            result.chunks += sum(len(document.chunks) for document in commit.documents.values())
            named = commit.blank_ids[: max(0, _MAX_BLANKS_NAMED - blanks)]
            result.skipped += [Skipped(id, BLANK) for id in named]
            blanks += len(commit.blank_ids)
            done = commit.share
            commit.documents.clear()  # not to hold them while waiting for the next step
            await report(done)
        if blanks > _MAX_BLANKS_NAMED:
            result.warnings.insert(0, f"{blanks:,} records held no text, and were skipped.")

    async def _check_room(self, session: Collection, owner: Owner, sources: list[Source]) -> None:
        limit = self._settings.max_session_chunks
        lengths = await self._in_thread(owner, _count_chunks, sources, limit)
        chunks = sum(lengths.values())
        if chunks <= limit:
            stored = (await session.table.query().select(["id"]).to_arrow())["id"].to_pylist()
            chunks += sum(id not in lengths for id in stored)
        if lengths and chunks > limit:
            raise OverLimit(
                f"That would put at least {chunks} chunks in {SESSION!r}, over the limit of "
                f"{limit} (max_session_chunks). Delete some documents, or use another collection."
            )

    def _step(self, owner: Owner) -> anyio.Semaphore:
        return self._steps.setdefault(owner, anyio.Semaphore(_STEPS_PER_OWNER))

    async def _in_thread(self, owner: Owner, work: Callable[..., Result], *args: object) -> Result:
        async with self._step(owner):
            return await anyio.to_thread.run_sync(work, *args)


def _count_chunks(sources: list[Source], limit: int) -> dict[str, int]:
    """The number of chunks in each document, until together they pass `limit`."""
    lengths: dict[str, int] = {}
    total = 0
    for document in (d for source in sources for d in source.documents() if d.chunks):
        total += len(document.chunks) - lengths.get(document.id, 0)
        lengths[document.id] = len(document.chunks)
        if total > limit:
            break
    return lengths


def _commits(sources: list[Source], writer: str | None) -> Iterator[_Commit]:
    """The documents, a commit at a time. Only the last has a `share` of 1, and it may be empty."""
    total = sum(source.size + 1 for source in sources)
    commit, before = _Commit(), 0
    for source in sources:
        for number, document in enumerate(source.documents(), 1):
            document.digest, document.writer = source.digest, writer
            if document.chunks:
                commit.documents[document.id] = document
            else:
                commit.blank_ids.append(document.id)
            commit.chunks += len(document.chunks)
            commit.size += len(document.text) + len(document.chunks) * document.metadata.row_bytes
            if (
                commit.chunks + len(commit.blank_ids) >= _COMMIT_CHUNKS
                or commit.size >= _COMMIT_BYTES
            ):
                commit.share = (before + source.size * number / source.count) / total
                yield commit
                commit = _Commit()
        before += source.size + 1
    yield commit
