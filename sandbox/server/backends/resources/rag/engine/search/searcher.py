"""From a query to ranked passages."""

from dataclasses import dataclass, field
from functools import partial

import anyio

from ...settings import QUERY_CHARS
from ...types import Passage
from ..batcher import Batcher
from ..models.onnx import Floats, OnnxModel
from ..storage.layout import Row
from ..storage.snapshot import Scores, Snapshot
from .ranking import fuse, gather, passage_of
from .wording import RESCORED, rescore, without_stop_words

_CANDIDATES = 50  # at least, from each kind of search
_MAX_CANDIDATES = 5_000
_RERANKED = 25  # at least


@dataclass
class Searcher:
    """A search of one snapshot, with the options that all queries of one call share."""

    snapshot: Snapshot
    top_k: int
    condition: str
    per_document: int | None
    lists: bool  # whether a blank query lists the documents that meet `condition`
    keywords: bool
    embed: Batcher[str, Floats] | None
    reranker: OnnxModel | None
    # One query at a time, or every other caller would wait behind a whole batch.
    _reranking: anyio.Lock = field(default_factory=anyio.Lock)

    async def __call__(self, query: str) -> list[Passage]:
        if not (query := query.strip()[:QUERY_CHARS]):
            if not self.lists:
                return []
            firsts = await self.snapshot.first_chunks(self.top_k, self.condition)
            return [passage_of([row], 0.0) for row in firsts]
        vector = (await self.embed([query]))[0] if self.embed else None
        keywords = without_stop_words(query)
        # Neighbours are joined, so a few more chunks are read than passages are wanted.
        count = max(2 * self.top_k, _RERANKED if self.reranker else RESCORED)
        while True:
            scores = await self._scores(keywords, vector, max(2 * count, _CANDIDATES))
            best = sorted(scores, key=scores.__getitem__, reverse=True)[:count]
            rows = await self.snapshot.rows(best) if best else []
            ranked = [(row, scores[row_id]) for row, row_id in zip(rows, best, strict=True)]
            if self.embed and self.keywords:
                ranked = rescore(keywords, ranked)
            passages = gather(ranked, self.top_k, self.per_document)
            if len(passages) == self.top_k or len(best) < count or count >= _MAX_CANDIDATES:
                break
            count = min(4 * count, _MAX_CANDIDATES)
        if self.reranker and ranked:
            ranked = await self._rerank(self.reranker, query, ranked)
            passages = gather(ranked, self.top_k, self.per_document)
        return passages

    async def many(self, queries: list[str]) -> list[list[Passage]]:
        await self.snapshot.expect(len(queries))
        if len(queries) == 1:
            return [await self(queries[0])]
        async with anyio.create_task_group() as tasks:
            searches = [tasks.create_task(self(query)) for query in queries]
        return [search.return_value for search in searches]

    async def _scores(self, keywords: str, vector: Floats | None, limit: int) -> Scores:
        matching = partial(self.snapshot.matching, keywords, limit, self.condition)
        if vector is None:
            return await matching()
        nearest = partial(self.snapshot.nearest, vector, limit, self.condition)
        if not self.keywords:
            return await nearest()
        async with anyio.create_task_group() as tasks:
            near, matched = tasks.create_task(nearest()), tasks.create_task(matching())
        return fuse(near.return_value, matched.return_value, limit)

    async def _rerank(
        self, reranker: OnnxModel, query: str, ranked: list[tuple[Row, float]]
    ) -> list[tuple[Row, float]]:
        # The model is slow. From a long ranking it sees the best chunks, and each document's best.
        firsts = {row.id: row for row, _ in reversed(ranked)}
        count = max(2 * self.top_k, _RERANKED)
        rows = [row for row, _ in ranked[:count]]
        rows += [row for row, _ in ranked[count:] if firsts[row.id] is row][:count]
        texts = ("\n".join([*row.read_place().headings, row.text]) for row in rows)
        async with self._reranking:
            scores = (await reranker([(query, text) for text in texts])).tolist()
        return sorted(zip(rows, scores, strict=True), key=lambda pair: pair[1], reverse=True)
