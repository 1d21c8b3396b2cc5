"""One open collection, and every change to it. Each change is one commit: all of it, or none."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import numpy as np
import pyarrow as pa
from lancedb import AsyncConnection, AsyncTable
from lancedb.expr import Expr, col

from schemas.errors import ToolError

from ..models.embedder import TEXTS_PER_RUN, Embedder
from ..models.onnx import Floats
from . import lance_errors, layout
from .layout import Documents
from .maintenance import Maintenance, create_indexes, index_names
from .snapshot import MemoryCopies, Snapshot


class Collection:
    """One LanceDB table, with its lock for writing, its maintenance and its newest snapshot."""

    def __init__(
        self, db: AsyncConnection, table: AsyncTable, schema: pa.Schema, copies: MemoryCopies
    ) -> None:
        self.name: str = table.name
        self.manifest = layout.read_manifest(self.name, schema)
        self.writing = anyio.Lock()
        self.maintenance = Maintenance(self.name, table, self.writing)
        self.table = table
        self.last_used = anyio.current_time()
        self._dropped = False
        self._db = db
        self._schema = schema
        self._copies = copies
        self._snapshot: Snapshot | None = None
        self._refreshing = anyio.Lock(fast_acquire=True)
        self._claims: dict[str, anyio.Event] = {}

    @classmethod
    async def open(
        cls, db: AsyncConnection, table: AsyncTable, copies: MemoryCopies
    ) -> "Collection":
        self = cls(db, table, await table.schema(), copies)
        await create_indexes(table)  # does nothing unless it is new, or was left half made
        return self

    def close(self) -> None:
        self.maintenance.scope.cancel()
        if self._snapshot:
            self._snapshot.close()

    async def drop(self) -> None:
        self._dropped = True
        async with self.writing:
            await self._db.drop_table(self.name, ignore_missing=True)

    @property
    def is_idle(self) -> bool:
        """Whether closing it would cut no indexing and no maintenance short."""
        return not (self._claims or self.writing.locked() or self.maintenance.is_due)

    async def is_gone(self) -> bool:
        """Whether another process has dropped it, and perhaps made a new one by its name."""
        try:
            return bool((await self.table.schema()).metadata != self._schema.metadata)
        except RuntimeError as error:
            if not lance_errors.is_missing(error):
                raise
            return True

    def mismatch(self, embedder: Embedder | None) -> str | None:
        """Why `embedder` can't write to the collection or search its vectors, if it can't."""
        manifest = self.manifest
        if embedder.matches(manifest.fingerprint) if embedder else manifest.embedder is None:
            return None
        theirs = f"the embedder {manifest.embedder!r}" if manifest.embedder else "no embedder"
        ours = repr(embedder.name) if embedder else "none"
        if embedder and embedder.name == manifest.embedder:
            ours += " with other weights or settings"
        return (
            f"Collection {self.name!r} was built with {theirs}, but this gateway has {ours}. "
            'Search it with mode "keyword", index into another collection, or set '
            "resources.rag.config.embedder as it was."
        )

    def check_embedder(self, embedder: Embedder | None) -> None:
        if problem := self.mismatch(embedder):
            raise ToolError(problem)

    async def snapshot(self) -> Snapshot:
        """The newest version, whichever process wrote it."""
        version = await self.table.version()
        if self._snapshot is None or self._snapshot.version != version:
            async with self._refreshing:
                if self._snapshot is None or self._snapshot.version != version:
                    table = await self._db.open_table(self.name, version=version)
                    size = await table.count_rows()
                    names = (await table.schema()).names
                    # Midway through an upgrade, the new column has no index yet.
                    ready = self.manifest.format > 1 or "searched" in await index_names(table)
                    if self._snapshot:
                        self._snapshot.close()
                    searched = "searched" if ready else "text"
                    self._snapshot = Snapshot(table, version, size, names, searched, self._copies)
        return self._snapshot

    async def _upgrade(self) -> None:
        """Bring a collection of format 1 up to date, in one commit that changes no old column."""
        if layout.format_of(self._schema) == layout.FORMAT:
            return
        async with self.writing:
            with anyio.CancelScope(shield=True):
                try:
                    if layout.format_of(await self.table.schema()) == 1:
                        await self.table.add_columns(layout.ADDED_IN_FORMAT_2)
                except (RuntimeError, ValueError):  # unless another process got there first
                    if layout.format_of(await self.table.schema()) == 1:
                        raise
                await create_indexes(self.table)
                self._schema = await self.table.schema()
                self.maintenance.changed(0)

    @asynccontextmanager
    async def claim(self, digests: dict[str, str], writer: str | None) -> AsyncIterator[set[str]]:
        """Lock some paths for one job. Yield those where others stored a different file."""
        while busy := self._claims.keys() & digests.keys():
            await self._claims[busy.pop()].wait()
        released = anyio.Event()
        self._claims |= dict.fromkeys(digests, released)
        try:
            yield await self._conflicts(digests, writer) if digests else set()
        finally:
            for path in digests:
                del self._claims[path]
            released.set()

    async def _conflicts(self, digests: dict[str, str], writer: str | None) -> set[str]:
        conflicts = set()
        for column in ("source", "id"):  # an inline document may have a path for its id
            async for row in self._distinct(column, list(digests), "digest", "writer"):
                if row["writer"] != writer and row["digest"] != digests[row[column]]:
                    conflicts.add(row[column])
        return conflicts

    async def _distinct(
        self, column: str, values: list[str], *others: str
    ) -> AsyncIterator[dict[str, Any]]:
        """The rows whose `column` is among `values`, with few repeats among them."""
        columns = [column, *others]
        query = self.table.query().where(col(column).isin(values)).select(columns)
        async for batch in await query.to_batches():
            for row in pa.table(batch).group_by(columns).aggregate([]).to_pylist():
                yield row

    async def put(
        self,
        documents: Documents,
        embedder: Embedder | None,
        advance: Callable[[int], Awaitable[None]],
    ) -> int:
        """Store documents, and return how many took the place of others."""
        self.last_used = anyio.current_time()
        await self._upgrade()
        vectors = await self._vectors(documents, embedder, advance) if embedder else None
        rows = await anyio.to_thread.run_sync(layout.rows, self._schema, documents, vectors)
        ours = col("id").isin([document.id for document in documents])
        lengths = {document.id: len(document.chunks) for document in documents}

        async def commit(shrinks: bool) -> int:
            merge = self.table.merge_insert("key")
            merge = merge.when_matched_update_all().when_not_matched_insert_all()
            if shrinks:  # this reads the whole table, so only when there are chunks to remove
                merge = merge.when_not_matched_by_source_delete(ours)
            result: Any = await merge.execute(rows)
            return int(result.version)

        async with self.writing:
            if self._dropped:
                raise ToolError(f"Collection {self.name!r} was dropped during this call.")
            with anyio.CancelScope(shield=True):
                version = await self.table.version()
                old = await self.table.query().where(ours).select(["id", "chunk"]).to_list()
                shrinks = any(row["chunk"] >= lengths[row["id"]] for row in old)
                if await commit(shrinks) != version + 1 and not shrinks:
                    await commit(True)  # another process wrote meanwhile, perhaps these very ids
                self.maintenance.changed(len(rows))
        return len({row["id"] for row in old})

    async def _vectors(
        self,
        documents: Documents,
        embedder: Embedder,
        advance: Callable[[int], Awaitable[None]],
    ) -> Floats:
        """A vector for each chunk. Those that haven't changed keep theirs: embedding is slow."""
        ours = col("id").isin([document.id for document in documents])
        old = await self.table.query().where(ours).select(["searched", "vector"]).to_arrow()
        stored = old["vector"].combine_chunks().flatten().to_numpy()
        stored = stored.reshape(-1, len(embedder.fingerprint))
        known = dict(zip(old["searched"].to_pylist(), stored, strict=True))

        chunks = [chunk.searched for document in documents for chunk in document.chunks]
        new = sorted(set(chunks) - known.keys(), key=len)
        for at in range(0, len(new), TEXTS_PER_RUN):
            texts = new[at : at + TEXTS_PER_RUN]
            known.update(zip(texts, await embedder.documents(texts), strict=True))
            await advance(len(chunks) * (at + len(texts)) // len(new))
        return np.array([known[chunk] for chunk in chunks])

    async def export(self, path: str) -> None:
        """Write the rows and the manifest to an Arrow file, which `read_export` reads."""
        rows = await (await self.snapshot()).table.query().to_arrow()
        await anyio.to_thread.run_sync(_write_export, path, rows, self._schema)

    async def add(self, rows: pa.Table) -> None:
        """Append rows that were exported."""
        if len(rows):
            async with self.writing:
                await self.table.add(rows)
                self.maintenance.changed(len(rows))
            await self.maintenance.flush(fully=False)

    async def delete(self, condition: Expr | str) -> int:
        """Remove the documents that meet `condition`, and return how many there were."""
        async with self.writing:
            with anyio.CancelScope(shield=True):
                query = self.table.query().where(condition).select(["chunk"])
                chunks = (await query.to_arrow())["chunk"].to_numpy()
                if len(chunks):
                    await self.table.delete(condition)
                    self.maintenance.changed(0)
        return int((chunks == 0).sum())

    async def prune(self, digests: dict[str, str]) -> None:
        """Remove the records that came from other versions of some files, given by path."""
        if not digests:
            return
        rows = self._distinct("source", list(digests), "digest")
        stale = {row["source"] async for row in rows if row["digest"] != digests[row["source"]]}
        for path in stale:
            await self.delete((col("source") == path) & (col("digest") != digests[path]))


def read_export(path: str, writer: str | None) -> pa.Table:
    """The rows of an exported collection, as if `writer` had indexed them."""
    with pa.ipc.open_file(path) as file:
        rows = file.read_all()
    return _written_by(writer, rows)


def _write_export(path: str, rows: pa.Table, schema: pa.Schema) -> None:
    # The same rows give the same bytes in every fork, which checkpoints then store once.
    rows = _written_by(None, rows.cast(schema)).sort_by(
        [("id", "ascending"), ("chunk", "ascending")]
    )
    with pa.ipc.new_file(path, schema) as file:
        file.write_table(rows.combine_chunks())


def _written_by(writer: str | None, rows: pa.Table) -> pa.Table:
    writers = pa.array([writer] * len(rows), pa.string())
    return rows.set_column(rows.schema.get_field_index("writer"), "writer", writers)
