"""All reading of a collection, which is done on one version of it."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import anyio
import msgspec
import numpy as np
import pyarrow as pa
from cachetools import LRUCache
from lancedb import AsyncTable
from lancedb.expr import Expr, col
from lancedb.query import MatchQuery

from ...types import Stored, is_url
from ..batcher import Batcher
from ..models.onnx import Floats
from . import layout
from .layout import Row, read_rows

Scores = dict[int, float]  # by row id

_MAX_ROWS = 8_192  # of a collection that is copied to memory
_MAX_BYTES = 256 * 2**20  # of all copies together
_SEARCHES_BEFORE_COPYING = 8  # a version that is soon replaced isn't worth the copy


class MemoryCopy:
    """A small collection's rows and vectors, in memory.

    On a small table nearly all that a LanceDB query costs is its planning. A copy spares a hybrid
    search two queries of its three.
    """

    def __init__(self, table: pa.Table) -> None:
        self.size: int = table.nbytes
        self.rows: dict[int, Row] = read_rows(table)
        self._row_ids = table["_rowid"].to_numpy()
        if "vector" in table.column_names:
            vectors = table["vector"].combine_chunks()
            self._vectors = vectors.flatten().to_numpy().reshape(-1, vectors.type.list_size)

    def nearest(self, vector: Floats, limit: int) -> Scores:
        scores = self._vectors @ vector
        best = np.argpartition(-scores, limit)[:limit] if limit < len(scores) else slice(None)
        return dict(zip(self._row_ids[best].tolist(), scores[best].tolist(), strict=True))


MemoryCopies = LRUCache["Snapshot", MemoryCopy]


def new_copy_cache() -> MemoryCopies:
    return LRUCache(_MAX_BYTES, getsizeof=attrgetter("size"))


class Snapshot:
    """One version of a collection. Writes that come later don't show in it.

    Searches give row ids, which are cheap; only the rows that win are then read.
    """

    def __init__(
        self,
        table: AsyncTable,
        version: int,
        size: int,
        columns: list[str],
        searched: str,
        copies: MemoryCopies,
    ) -> None:
        """`searched` is the one of its `columns` that has the keyword index."""
        self._row_columns = [name for name in Row.__struct_fields__ if name in columns]
        self._has_vectors = "vector" in columns
        self._searched = searched
        self.table = table
        self.version = version
        self._size = size
        self._copies = copies
        self._searches = 0
        self._copying = self._closed = False
        self._take = Batcher(partial(_take, table, self._row_columns))

    def close(self) -> None:
        """Drop any copy in memory. Searches under way may finish."""
        self._closed = True
        self._copies.pop(self, None)

    async def expect(self, searches: int) -> None:
        """Note that searches are coming, and copy the table to memory if that now pays."""
        if self._size > _MAX_ROWS or self._copying or self._copies.get(self):
            return
        self._searches += searches
        if self._searches < _SEARCHES_BEFORE_COPYING:
            return
        self._searches, self._copying = 0, True
        try:
            columns = self._row_columns + ["vector"] * self._has_vectors
            table = await self.table.query().select(columns).with_row_id().to_arrow()
        finally:
            self._copying = False
        if not self._closed and table.nbytes <= _MAX_BYTES:
            self._copies[self] = MemoryCopy(table)

    async def nearest(self, vector: Floats, limit: int, condition: str) -> Scores:
        """Cosine similarities. Every partition is searched, so a filter costs no recall."""
        if not condition and (copy := self._copies.get(self)):
            return copy.nearest(vector, limit)
        query = self.table.query().nearest_to(vector).distance_type("dot").search_effort(1)
        query = query.refine_factor(1)  # the index is quantized: score by the true vectors
        distances = await _scores(query, "_distance", limit, condition)
        return {row: 1 - distance for row, distance in distances.items()}

    async def matching(self, text: str, limit: int, condition: str) -> Scores:
        """BM25 scores. A MatchQuery has no syntax, so any text is a legal one."""
        match = MatchQuery(text, self._searched)  # type: ignore[call-arg]  # the rest are optional
        query = self.table.query().nearest_to_text(match)
        return await _scores(query, "_score", limit, condition)

    async def rows(self, row_ids: list[int]) -> Sequence[Row]:
        if copy := self._copies.get(self):
            return [copy.rows[row_id] for row_id in row_ids]
        return await self._take(row_ids)

    async def first_chunks(self, limit: int, condition: str) -> list[Row]:
        """The first chunks of some documents that meet `condition`."""
        query = self.table.query().where(f"chunk = 0 AND {condition or 'true'}").limit(limit)
        found = await query.select(self._row_columns).with_row_id().to_arrow()
        return list(read_rows(found).values())

    async def files(self) -> list[str]:
        """The paths of the files that documents came from."""
        return await self._distinct("source", "source IS NOT NULL")

    async def named(self, names: list[str], workspace: str | None) -> tuple[Expr, list[str]]:
        """A condition for the documents that `names` stand for, and the names that have none.

        Only a name that is no document's id is read as a path.
        """
        ids = await self._distinct("id", col("id").isin(names))
        files = await self._distinct("source", col("source").isin(names))
        exact = {*ids, *files}
        spelled = {name: as_indexed(name, workspace) for name in names if name not in exact}
        used: set[str] = set()
        if wanted := set(spelled.values()):
            inside, used = await anyio.to_thread.run_sync(_files_under, await self.files(), wanted)
            records = await self._distinct("id", col("id").isin(wanted) & (col("source") != ""))
            ids, files, used = ids + records, files + inside, used.union(records)
        missing = [name for name, path in spelled.items() if path not in used]
        return col("id").isin(ids) | col("source").isin(files), missing

    async def _distinct(self, column: str, condition: Expr | str) -> list[str]:
        found = await self.table.query().where(condition).select([column]).to_arrow()
        return list(found[column].unique().to_pylist())

    async def document(self, id: str, offset: int, limit: int) -> Stored | None:
        """Part of a document's text, or None if there is no such document."""
        end = offset + limit
        wanted = ((col("stop") > offset) & (col("start") < end)) | (col("chunk") == 0)
        query = self.table.query().where((col("id") == id) & wanted)
        rows = await query.select(["start", "stop", "length", "text", "metadata"]).to_list()
        if not rows:
            return None
        chunks = sorted((row["start"], row["text"]) for row in rows if row["stop"] > offset)
        text = layout.join(chunks)[offset - chunks[0][0] :][:limit] if chunks else ""
        length = rows[0]["length"]
        metadata = msgspec.json.decode(rows[0]["metadata"])
        return Stored(id, text, metadata, length, end if end < length else None)


async def _take(table: AsyncTable, columns: list[str], row_ids: list[int]) -> list[Row]:
    query = table.take_row_ids(sorted(set(row_ids)), with_row_id=True)
    rows = read_rows(await query.select(columns).to_arrow())
    return [rows[row_id] for row_id in row_ids]


async def _scores(query: Any, column: str, limit: int, condition: str) -> Scores:
    if condition:
        query = query.where(condition)
    found = await query.select([column]).with_row_id().limit(limit).to_arrow()
    return dict(zip(found["_rowid"].to_pylist(), found[column].to_pylist(), strict=True))


def as_indexed(path: str, workspace: str | None) -> str:
    """A path as it is stored: `./docs/a` and `WORKSPACE/docs/a` are `docs/a`. A last / stays."""
    if is_url(path):
        return path
    plain = path and posixpath.normpath(path)
    if workspace:
        plain = "." if plain == workspace else plain.removeprefix(posixpath.join(workspace, ""))
    return f"{plain}/" if path.endswith("/") else plain


def _files_under(files: Iterable[str], paths: set[str]) -> tuple[list[str], set[str]]:
    """The files that are among `paths` or in folders that are; and which of `paths` have any."""
    found, used = [], set()
    for file in files:
        if holders := paths.intersection(_path_and_parents(file)):
            found.append(file)
            used |= holders
    return found, used


def _path_and_parents(path: str) -> Iterator[str]:
    """A path and the folders above it, but not `/`, which is a likely id of a web page."""
    yield path
    if not path.startswith("/") and not is_url(path):
        yield "./"
    while (path := posixpath.dirname(path)).strip("/"):
        yield f"{path}/"
