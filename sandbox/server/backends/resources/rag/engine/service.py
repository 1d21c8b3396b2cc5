"""What the engine does for each request."""

from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from schemas.errors import ToolError, Unavailable

from .. import protocol
from ..protocol import Target, TempFile
from ..settings import SESSION
from ..types import CollectionInfo, Deleted, Passage, Stored
from .ingest.indexer import Indexer, Report
from .models.embedder import Embedder, load_reranker
from .models.onnx import OnnxModel
from .search.searcher import Searcher
from .storage import layout, metadata
from .storage.collection import Collection, read_export
from .storage.snapshot import as_indexed
from .storage.store import Location, Store

_IMPLICIT = ("default", SESSION)  # before their first write they are empty, not missing


class Service:
    """The store and the models, with a method for each kind of request."""

    def __init__(
        self, store: Store, indexer: Indexer, embedder: Embedder | None, reranker: OnnxModel | None
    ) -> None:
        self._store = store
        self._embedder = embedder
        self._reranker = reranker
        self._indexer = indexer

    @classmethod
    async def open(cls, request: protocol.Open, tasks: TaskGroup) -> "Service":
        settings = request.settings
        store = await Store.connect(settings, request.reserve_mb, tasks)
        embedder = await Embedder.load(settings.embedder) if settings.embedder else None
        reranker = await load_reranker(settings.reranker) if settings.reranker else None
        return cls(store, Indexer(settings, store, embedder), embedder, reranker)

    async def answer(
        self, request: protocol.Request, attachments: list[TempFile], report: Report
    ) -> object:
        match request:
            case protocol.Index():
                return await self._indexer.index(request, attachments, report)
            case protocol.FinishIndexing():
                if collection := await self._find_existing(request.target):
                    # The operator's process is about to end, and maintenance with it.
                    await collection.maintenance.flush(fully=request.target.session is None)
                return None
            case protocol.Delete():
                return await self.delete(request)
            case protocol.Drop():
                return await self.drop(request.target)
            case protocol.Export():
                if collection := await self._find_existing(request.target):
                    await collection.export(request.path)
                return collection is not None
            case protocol.Import():
                await self.import_(request)
                return None
        # A read is tried twice, as maintenance or a drop may remove files under it.
        with suppress(ExceptionGroup, OSError, RuntimeError, ValueError):
            return await self._read(request)
        return await self._read(request)

    async def _read(self, request: protocol.Request) -> object:
        match request:
            case protocol.Search():
                return await self.search(request)
            case protocol.Get():
                return await self.get(request)
            case protocol.Describe():
                return await self.describe(request)
        assert isinstance(request, protocol.Files)
        collection = await self._find_existing(request.target)
        return await (await collection.snapshot()).files() if collection else []

    async def search(self, request: protocol.Search) -> list[list[Passage]]:
        if request.mode == "vector" and not self._embedder:
            raise Unavailable(
                'This gateway has no embedder (resources.rag.config.embedder). Use mode "keyword".'
            )
        if request.rerank and not self._reranker:
            raise Unavailable(
                "This gateway has no reranker (resources.rag.config.reranker). Leave `rerank` out."
            )
        condition = metadata.condition(request.where or {})
        collection = await self._find(request.target)
        if collection is None:
            return [[] for _ in request.queries]
        embed = None
        if request.mode != "keyword":
            collection.check_embedder(self._embedder)
            embed = self._embedder.queries_of(request.target.owner) if self._embedder else None
        searcher = Searcher(
            await collection.snapshot(),
            request.top_k,
            condition,
            request.per_document,
            lists=request.where is not None,
            keywords=request.mode != "vector",
            embed=embed,
            reranker=None if request.rerank is False else self._reranker,
        )
        return await searcher.many(request.queries)

    async def get(self, request: protocol.Get) -> Stored | None:
        if collection := await self._find(request.target):
            snapshot = await collection.snapshot()
            for id in (request.id, as_indexed(request.id, request.workspace)):
                if stored := await snapshot.document(id, request.offset, request.limit):
                    return stored
        return None

    async def delete(self, request: protocol.Delete) -> Deleted:
        location = await self._store.locate_writable(request.target)
        ids, condition = request.ids or [], metadata.condition(request.where or {})
        collection = await self._find(request.target, location)
        if collection is None or not (ids or condition):
            return Deleted(0, ids)
        if condition:
            return Deleted(await collection.delete(condition))
        named, missing = await (await collection.snapshot()).named(ids, request.workspace)
        return Deleted(await collection.delete(named), missing)

    async def drop(self, target: Target) -> Deleted:
        location = await self._store.locate_writable(target)
        collection = await self._find(target, location)
        if collection is None:
            return Deleted(0)
        documents = await collection.table.count_rows("chunk = 0")
        await self._store.drop(location)
        return Deleted(documents)

    async def import_(self, request: protocol.Import) -> None:
        rows = await anyio.to_thread.run_sync(read_export, request.path, request.target.session)
        location = await self._store.locate_writable(request.target)
        collection = await self._store.find(location, create=rows.schema)
        assert collection is not None
        await collection.add(rows)

    async def describe(self, request: protocol.Describe) -> list[CollectionInfo]:
        described = []
        for name in [*await self._store.names(request.owner), SESSION]:
            info = CollectionInfo(name, read_only=False, shared=False)
            try:
                location = await self._store.locate(Target(name, request.owner, request.session))
                info.read_only = self._store.is_read_only(location)
                info.shared = self._store.is_public(location)
                collection = await self._store.find(location)
                if collection is None:
                    continue
                info.documents = await collection.table.count_rows("chunk = 0")
                info.chunks = await collection.table.count_rows()
                info.embedder = collection.manifest.embedder
                info.format = layout.format_of(await collection.table.schema())
                info.problem = collection.mismatch(self._embedder)
            except ToolError as error:
                info.problem = str(error)
            described.append(info)
        return described

    async def _find(self, target: Target, location: Location | None = None) -> Collection | None:
        """The collection. If it is missing: None for an implicit one, and ToolError otherwise."""
        collection = await self._store.find(location or await self._store.locate(target))
        if collection is None and target.collection not in _IMPLICIT:
            raise await self._store.missing(target)
        return collection

    async def _find_existing(self, target: Target) -> Collection | None:
        return await self._store.find(await self._store.locate(target))
