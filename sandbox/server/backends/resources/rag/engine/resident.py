"""Copies in memory of the small collections that are searched most.

On a small table nearly all that a LanceDB query costs is its planning. A copy spares a hybrid
search two queries of its three.
"""

from collections import OrderedDict
from collections.abc import Hashable

import numpy as np
import pyarrow as pa

from sandbox.server.backends.resources.rag.engine.layout import Row, read_rows
from sandbox.server.backends.resources.rag.engine.onnx_model import Floats

MAX_ROWS = 8_192
_MAX_BYTES = 256 * 2**20  # of all copies together


class Resident:
    def __init__(self, table: pa.Table) -> None:
        self.size: int = table.nbytes
        self.rows: dict[int, Row] = read_rows(table)
        self._row_ids = table["_rowid"].to_numpy()
        if "vector" in table.column_names:
            vectors = table["vector"].combine_chunks()
            self._vectors = vectors.flatten().to_numpy().reshape(-1, vectors.type.list_size)

    def nearest(self, vector: Floats, limit: int) -> dict[int, float]:
        scores = self._vectors @ vector
        best = np.argpartition(-scores, limit)[:limit] if limit < len(scores) else slice(None)
        return dict(zip(self._row_ids[best].tolist(), scores[best].tolist(), strict=True))


class Residents:
    """Past the budget, the copy that has gone unused the longest is let go."""

    def __init__(self) -> None:
        self._copies: OrderedDict[Hashable, Resident] = OrderedDict()

    def get(self, key: Hashable) -> Resident | None:
        if key in self._copies:
            self._copies.move_to_end(key)
        return self._copies.get(key)

    def add(self, key: Hashable, resident: Resident) -> None:
        self._copies[key] = resident
        while sum(copy.size for copy in self._copies.values()) > _MAX_BYTES:
            self._copies.popitem(last=False)

    def discard(self, key: Hashable) -> None:
        self._copies.pop(key, None)
