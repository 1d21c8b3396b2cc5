"""Reads one version of a collection. Writes that come later don't show in it."""

from collections.abc import Sequence
from typing import Any

import msgspec
from lancedb import AsyncTable
from lancedb.expr import col
from lancedb.query import MatchQuery

from sandbox.server.backends.resources.rag.engine import layout
from sandbox.server.backends.resources.rag.engine.batcher import Batcher
from sandbox.server.backends.resources.rag.engine.onnx_model import Floats
from sandbox.server.backends.resources.rag.messages import Stored

Scores = dict[int, float]  # by row id, best first


class Row(msgspec.Struct):
    id: str
    chunk: int
    start: int
    page: int | None
    text: str
    metadata: str


class Snapshot:
    """Searches give row ids, which are cheap; only the rows that win are then read."""

    def __init__(self, table: AsyncTable, version: int, quantized: bool) -> None:
        self.table = table
        self.version = version
        self._quantized = quantized
        self.rows = Batcher(self._rows)

    async def nearest(self, vector: Floats, limit: int, condition: str) -> Scores:
        """Cosine similarities. Every partition is searched, so a filter costs no recall."""
        query = self.table.query().nearest_to(vector).distance_type("dot").search_effort(1)
        if self._quantized:
            query = query.refine_factor(1)  # the order, and the scores, of the true vectors
        distances = await _scores(query, "_distance", limit, condition)
        return {row: 1 - distance for row, distance in distances.items()}

    async def matching(self, text: str, limit: int, condition: str) -> Scores:
        """BM25 scores. A MatchQuery has no syntax, so any text is a legal one."""
        match = MatchQuery(text, "text")  # type: ignore[call-arg]  # the rest have defaults
        query = self.table.query().nearest_to_text(match)
        return await _scores(query, "_score", limit, condition)

    async def _rows(self, row_ids: list[int]) -> Sequence[Row]:
        query = self.table.take_row_ids(sorted(set(row_ids)), with_row_id=True)
        found = (await query.select(list(Row.__struct_fields__)).to_arrow()).to_pydict()
        rows = dict(
            zip(found["_rowid"], map(Row, *map(found.get, Row.__struct_fields__)), strict=True)
        )
        return [rows[row_id] for row_id in row_ids]

    async def document(self, id: str, offset: int, limit: int) -> Stored | None:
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


async def _scores(query: Any, column: str, limit: int, condition: str) -> Scores:
    if condition:
        query = query.where(condition)
    found = await query.select([column]).with_row_id().limit(limit).to_arrow()
    return dict(zip(found["_rowid"].to_pylist(), found[column].to_pylist(), strict=True))
