"""Ranking: two searches' scores are merged, and the best chunks are joined into passages."""

from collections import defaultdict

import msgspec
from msgspec.structs import asdict, replace

from ...types import Passage
from ..storage.layout import Row, join
from ..storage.snapshot import Scores

_PASSAGE_CHUNKS = 3
_VECTOR_WEIGHT = 0.6


def fuse(nearest: Scores, matching: Scores, limit: int) -> Scores:
    """A weighted mean of the two scores, each scaled so that a miss is 0 and its best is 1.

    Fusing ranks instead would throw away how far ahead a chunk is, which is what tells the one
    chunk that holds a rare word from the many that hold "the".
    """
    fused: Scores = defaultdict(float)
    for scores, weight in ((nearest, _VECTOR_WEIGHT), (matching, 1 - _VECTOR_WEIGHT)):
        if not scores:
            continue
        high, low = max(scores.values()), min(scores.values())
        if len(scores) < limit:  # nothing was cut off
            low = min(low, 0)
        for row, score in scores.items():
            fused[row] += weight * ((score - low) / (high - low) if high > low else 1)
    return fused


def gather(ranked: list[tuple[Row, float]], top_k: int, per_document: int | None) -> list[Passage]:
    """The best passages. A chunk next to a better one in the same section extends that one."""
    passages: list[tuple[list[Row], float]] = []
    by_document: dict[str, list[list[Row]]] = defaultdict(list)
    for row, score in ranked:
        own = by_document[row.id]
        if rows := next((rows for rows in own if _extends(row, rows)), None):
            rows.insert(0 if row.chunk < rows[0].chunk else len(rows), row)
        elif len(passages) == top_k:
            break
        elif per_document is None or len(own) < per_document:
            own.append([row])
            passages.append((own[-1], score))
    return [passage_of(rows, score) for rows, score in passages]


def _extends(row: Row, rows: list[Row]) -> bool:
    return (
        len(rows) < _PASSAGE_CHUNKS
        and row.page == rows[0].page
        and row.chunk in (rows[0].chunk - 1, rows[-1].chunk + 1)
        and replace(row.read_place(), line=None) == replace(rows[0].read_place(), line=None)
    )


def passage_of(rows: list[Row], score: float) -> Passage:
    first = rows[0]
    text = join([(row.start, row.text) for row in rows])
    margin = len(text) - len(text.lstrip())
    place = asdict(first.read_place())
    if line := place.pop("line"):
        line += text.count("\n", 0, margin)
        place["lines"] = line, line + text.strip().count("\n")
    metadata, offset = msgspec.json.decode(first.metadata), first.start + margin
    return Passage(
        first.id, text.strip(), round(score, 6), metadata, offset, page=first.page, **place
    )
