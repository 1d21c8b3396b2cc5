"""The rag tools. They check parameters and fit results to a frame; the engine does the work."""

from collections.abc import AsyncGenerator
from functools import partial
from types import NoneType
from typing import Annotated, Any, TypeVar

import anyio
import msgspec
from msgspec import Meta, Struct

from sandbox.content.images import ENVELOPE_BYTES
from sandbox.in_box import files
from sandbox.server.backends import (
    Backend,
    Box,
    BoxError,
    Emit,
    InvalidParams,
    OverLimit,
    Owner,
    ToolError,
    tool,
)

from . import protocol, web
from .client import Engine
from .in_box import corpus
from .indexing import File, IndexJob
from .protocol import Served, Target
from .settings import MAX_FILES, SESSION, RagSettings
from .types import (
    CollectionInfo,
    Deleted,
    Document,
    Found,
    Indexed,
    Mode,
    Name,
    Passage,
    Stored,
    Where,
    is_url,
)

Item = TypeVar("Item")
TopK = Annotated[int, Meta(ge=1, le=100)]

_MaybeStored: Any = Stored | None
_NOTES_BYTES = 30_000  # of a result, for what was skipped or missing
_MAX_LISTING_BYTES = 64 * 2**20


class BatchFound(Struct):
    """For each query in order, its passages."""

    results: list[list[Passage]]
    truncated: bool


class Collections(Struct):
    collections: list[CollectionInfo]


class RagBackend(Backend):
    """The `rag` resource. All sessions share one engine."""

    name = "rag"
    description = "Indexes documents, and finds passages by meaning and by keyword"
    version = "1.0"
    Settings = RagSettings
    settings: RagSettings

    async def warmup(self) -> None:
        settings = self.settings.with_absolute_paths(self.config_directory, self.storage_directory)
        self._engine = Engine(settings, self.storage_reserve_mb, self.background.start)
        await self._engine.start()

    async def initialize(
        self, worker_id: str, config: dict[str, Any], session_owner: Owner
    ) -> dict[str, Any]:
        # `process` is the engine process whose memory holds this session's own collection.
        return {"id": worker_id, "owner": session_owner, "process": None}

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        if (process := session_info["process"]) and process.alive:
            await self._engine.call(protocol.Drop(self._target(SESSION, session_info)), Deleted)

    async def checkpoint(self, worker_id: str, session_info: dict[str, Any]) -> bytes | None:
        """Keep the session's own collection. The others are stored already."""
        if session_info["process"] is None:
            return None
        async with anyio.NamedTemporaryFile() as file:
            request = protocol.Export(self._target(SESSION, session_info), str(file.name))
            return await file.read() if await self._engine.call(request, bool) else None

    async def restore(self, worker_id: str, session_info: dict[str, Any], state: bytes) -> None:
        session_info["process"] = await self._engine.start()
        async with anyio.NamedTemporaryFile() as file:
            await file.write(state)
            await file.flush()
            request = protocol.Import(self._target(SESSION, session_info), str(file.name))
            await self._engine.call(request, NoneType)

    @tool("rag:index")
    async def index(
        self,
        documents: list[Document] | None = None,
        paths: Annotated[list[str], Meta(max_length=MAX_FILES)] | None = None,
        collection: Name = "default",
        metadata: dict[str, Any] | None = None,
        replace: bool = False,
        *,
        session_info: dict[str, Any],
        box: Box,
        emit: Emit,
    ) -> Indexed:
        """Store documents or files so that rag:search finds them. An id that exists is replaced.

        Args:
            paths: Files, folders, globs such as `docs/**/*.{md,pdf}` and URLs, of text, HTML, PDF,
                Office, notebooks, mail, CSV or JSON Lines. A file's id is its path.
            collection: A new name makes a new one. All but `session` outlast this session.
            metadata: Added to every document's, to filter by.
            replace: Replace, rather than skip, a file that another session indexed under the same
                path.
        """
        if documents is None and paths is None:
            raise InvalidParams("Give `documents`, `paths` or both.")
        target = self._target(collection, session_info)
        if collection == SESSION:
            session_info["process"] = await self._engine.start()

        in_box = [path for path in paths or () if not is_url(path)]
        found = await _list_files(box, in_box) if in_box else []
        urls = {web.id_of(path): path for path in paths or () if is_url(path)}
        found += [File(id, 0, "") for id in urls]

        def read(path: str) -> AsyncGenerator[bytes | Served, None]:
            return web.download(box.egress, urls[path]) if path in urls else _read_file(box, path)

        report = partial(emit, "progress")
        job = IndexJob(self._engine, target, metadata or {}, report, replace=replace)
        indexed = await job.run(documents or [], found, read)
        lists: list[list[Any]] = [indexed.skipped, indexed.warnings]
        indexed.truncated = _truncate(lists, _NOTES_BYTES)
        return indexed

    @tool("rag:search", read_only=True)
    async def search(
        self,
        query: str,
        top_k: TopK = 5,
        collection: Name = "default",
        mode: Mode = "hybrid",
        where: Where | None = None,
        per_document: TopK | None = None,
        rerank: bool | None = None,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> Found:
        """Find the passages that best answer a query, best first. Each has its document's id.

        Args:
            query: A question or some words. If empty, all that meet `where` are listed.
            top_k: How many passages.
            mode: `vector` matches meaning, and `keyword` words.
            where: Conditions on metadata, such as `{"tag": ["a", "b"], "year": {"$gte": 2020}}`. A
                list means any of them. Also $ne, $nin, $gt, $lt and $lte.
            per_document: The most passages from one document.
            rerank: False skips the reranking model, if there is one, to be quicker.
        """
        target = self._target(collection, session_info)
        request = protocol.Search(target, [query], top_k, mode, where, per_document, rerank)
        [results] = await self._engine.call(request, list[list[Passage]])
        return Found(results, _truncate([results], emit.max_frame - ENVELOPE_BYTES))

    @tool("rag:batch_search", read_only=True, for_models=False)
    async def batch_search(
        self,
        queries: Annotated[list[str], Meta(max_length=256)],
        top_k: TopK = 5,
        collection: Name = "default",
        mode: Mode = "hybrid",
        where: Where | None = None,
        per_document: TopK | None = None,
        rerank: bool | None = None,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> BatchFound:
        """Run several searches at once. `results` holds a list of passages for each query.

        Args:
            queries: Questions, or some words each.
            top_k: How many passages to return for each query.
            collection: Where to look; rag:collections lists them.
            mode: `vector` matches meaning, `keyword` matches words, and `hybrid` does both.
            where: Conditions on metadata, as in rag:search.
            per_document: The most passages to take from any one document, for each query.
            rerank: Whether to use the reranking model, as in rag:search.
        """
        target = self._target(collection, session_info)
        request = protocol.Search(target, queries, top_k, mode, where, per_document, rerank)
        results = await self._engine.call(request, list[list[Passage]])
        return BatchFound(results, _truncate(results, emit.max_frame - ENVELOPE_BYTES))

    @tool("rag:get", read_only=True)
    async def get(
        self,
        id: str,
        collection: Name = "default",
        offset: Annotated[int, Meta(ge=0, le=2**53)] = 0,
        limit: Annotated[int, Meta(ge=1, le=150_000)] = 30_000,
        *,
        session_info: dict[str, Any],
        box: Box,
    ) -> Stored:
        """Read a stored document. While `next_offset` isn't null, there is more.

        Args:
            offset: The character to start at, such as a passage's `offset`.
            limit: The most characters.
        """
        request = protocol.Get(self._target(collection, session_info), id, offset, limit)
        stored: Stored | None = await self._engine.call(request, _MaybeStored)
        if stored is None and id.startswith("/"):
            request.workspace = await box.workspace()  # only now, as it starts the box
            stored = await self._engine.call(request, _MaybeStored)
        if stored is None:
            raise ToolError(
                f"Collection {collection!r} has no document {id!r}. Use an id that rag:search gave."
            )
        return stored

    @tool("rag:delete")
    async def delete(
        self,
        ids: Annotated[list[str], Meta(max_length=MAX_FILES)] | None = None,
        collection: Name = "default",
        where: Where | None = None,
        drop: bool = False,
        *,
        session_info: dict[str, Any],
        box: Box,
    ) -> Deleted:
        """Remove documents, or a whole collection. Give one of `ids`, `where` and `drop`.

        Args:
            ids: A file's path stands for all of its records, and `docs/` for all of a folder's
                files.
            where: As in rag:search.
            drop: Remove the collection itself.
        """
        if (ids is not None) + bool(where) + drop != 1:
            raise InvalidParams(
                "Give exactly one of `ids`, a `where` that isn't empty, and `drop`."
            )
        target = self._target(collection, session_info)
        request = protocol.Drop(target) if drop else protocol.Delete(target, ids, where)
        deleted = await self._engine.call(request, Deleted)
        if absolute := [name for name in deleted.missing if name.startswith("/")]:
            request = protocol.Delete(target, absolute, None, await box.workspace())
            more = await self._engine.call(request, Deleted)
            found = set(absolute).difference(more.missing)
            deleted.deleted += more.deleted
            deleted.missing = [name for name in deleted.missing if name not in found]
        deleted.truncated = _truncate([deleted.missing], _NOTES_BYTES)
        return deleted

    @tool("rag:collections", read_only=True)
    async def collections(self, *, worker_id: str, session_owner: Owner) -> Collections:
        """List the collections, with their sizes and whether you may write to them."""
        request = protocol.Describe(session_owner, worker_id)
        return Collections(await self._engine.call(request, list[CollectionInfo]))

    def _target(self, collection: str, session_info: dict[str, Any]) -> Target:
        """What a collection's name means in this session. Raises if its contents were lost."""
        if collection == SESSION and (process := session_info["process"]) and not process.alive:
            session_info["process"] = None
            raise ToolError(
                f"The retrieval engine was restarted, and the collection {SESSION!r}, which it "
                "held in memory, is now empty. Index its documents again."
            )
        return Target(collection, session_info["owner"], session_info["id"])


async def _read_file(box: Box, path: str) -> AsyncGenerator[bytes, None]:
    try:
        with await box.open(files.read, path) as channel:
            await channel.message(int)  # its size
            while frame := await channel.next_frame():
                yield frame[1]
    except (BoxError, OverLimit) as error:
        raise OSError(str(error)) from None


async def _list_files(box: Box, paths: list[str]) -> list[File]:
    listing = bytearray()
    with await box.open(corpus.list_files, paths, MAX_FILES + 1) as channel:
        while len(listing) <= _MAX_LISTING_BYTES and (frame := await channel.next_frame()):
            listing += frame[1]
    try:
        found = msgspec.json.decode(listing, type=list[File])
    except msgspec.DecodeError:
        raise ToolError("The files could not be listed. Index a part at a time.") from None
    if len(found) > MAX_FILES:
        raise OverLimit(f"Those paths hold over {MAX_FILES:,} files. Index a part at a time.")
    return found


def _truncate(lists: list[list[Item]], room: int) -> bool:
    """Drop items from the ends of the longest lists until all fit. Say whether any went."""
    sizes = [[len(msgspec.json.encode(item)) + 1 for item in items] for items in lists]
    excess = sum(map(sum, sizes)) - room
    truncated = excess > 0
    for rank in reversed(range(max(map(len, lists), default=0))):
        for items, size in zip(lists, sizes, strict=True):
            if excess > 0 and len(items) > rank:
                items.pop()
                excess -= size[rank]
    return truncated
