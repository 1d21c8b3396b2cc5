"""Keeps a collection quick as it changes: its indexes, compaction, and removal of old versions."""

import logging
import math
from contextlib import nullcontext, suppress
from datetime import timedelta

import anyio
from lancedb import AsyncTable
from lancedb.index import FTS, BTree, IvfRq, LabelList

from . import lance_errors, layout

log = logging.getLogger("towline.rag")

_QUIET_SECONDS = 1.0
_KEEP_SECONDS = 120  # old versions stay a while, for readers here and in other processes
# Rows outside the indexes are still found, by reading them all. These bound how many there are.
_MANY_ROWS = 256
_MANY_COMMITS = 32
_QUANTIZE_ROWS = 8_192  # below this, exact search is quick enough
_FRAGMENT_ROWS = 16_384  # compaction leaves fuller fragments alone, so its cost stays level
_REBUILD_ROWS = 2_048  # from here on, the index of tags is made anew and not updated
_VECTOR_INDEX = "vector_tier_"
# LanceDB builds indexes in memory, so only so many large collections are maintained at once.
_LARGE_ROWS = 131_072
_large_maintenance = anyio.Semaphore(2)


async def create_indexes(table: AsyncTable) -> None:
    """Create any missing index. Keyword search needs its index even on an empty table."""
    # ICU finds the words in Chinese and Japanese. Stop words stay: "IT" and "The Who" are queries.
    words = FTS(base_tokenizer="icu/split", remove_stop_words=False, max_token_length=128)
    searched = "text" if layout.format_of(await table.schema()) == 1 else "searched"
    wanted = {searched: words, "id": BTree(), "source": BTree(), "tags": LabelList()}
    while missing := wanted.keys() - (indexes := await index_names(table)).keys():
        column = max(missing)
        try:
            await table.create_index(column, config=wanted[column], replace=True)  # type: ignore[arg-type]
        except RuntimeError as error:
            if not lance_errors.is_lost_race(error):
                raise
    if "text" in indexes.keys() - wanted.keys():  # it is left from format 1
        with suppress(RuntimeError, ValueError):  # another process may drop it first
            await table.drop_index(indexes["text"])


async def index_names(table: AsyncTable) -> dict[str, str]:
    """The name of each column's index."""
    return {index.columns[0]: index.name for index in await table.list_indices()}


class Maintenance:
    """One collection's maintenance. It runs between writes, for at most a fifth of the time."""

    def __init__(self, name: str, table: AsyncTable, writing: anyio.Lock) -> None:
        self._name = name
        self._table = table
        self._writing = writing
        self._rows = self._commits = 0
        self._due = math.inf
        self._not_before = self._cleanup_at = 0.0
        self._wake = anyio.Event()
        self.scope = anyio.CancelScope()

    @property
    def is_due(self) -> bool:
        return self._due < math.inf

    def changed(self, rows: int) -> None:
        """Note a commit of so many rows, and schedule the next round."""
        self._rows += rows
        self._commits += 1
        urgent = self._rows >= _MANY_ROWS or self._commits >= _MANY_COMMITS
        self._due = max(self._not_before, anyio.current_time() + (0 if urgent else _QUIET_SECONDS))
        self._wake.set()

    async def resume(self) -> None:
        """Take up any work that an earlier process left. The last of it removes old versions."""
        if len(await self._table.list_versions()) > 1:  # type: ignore[no-untyped-call]
            self.changed(0)

    async def flush(self, fully: bool) -> None:
        """Run a round now if many rows await one, or with `fully` if anything does."""
        if fully and not self._commits:
            await self.resume()
        if self._commits and (fully or self._rows >= _MANY_ROWS):
            await self._run_once()

    async def run(self) -> None:
        """Run each round when it is due, until `scope` is cancelled."""
        with self.scope:
            while True:
                self._wake = anyio.Event()
                with anyio.CancelScope(deadline=self._due) as waiting:
                    await self._wake.wait()
                if waiting.cancelled_caught:
                    await self._run_once()

    async def _run_once(self) -> None:
        async with _large_maintenance if await self._is_large() else nullcontext(), self._writing:
            started = anyio.current_time()
            try:
                with anyio.CancelScope(shield=True):
                    await self._optimize()
                    await self._train_vector_index()
            except Exception as error:  # often another process at the same work; nothing is lost
                log.warning("maintenance of collection %r was put off: %s", self._name, error)
            now = anyio.current_time()
            if self._commits:  # one more round, later, removes what this one made obsolete
                self._cleanup_at = now + _KEEP_SECONDS + 5
            self._due = self._cleanup_at if self._cleanup_at > now else math.inf
            self._not_before = now + 4 * (now - started)
            self._rows = self._commits = 0
            self._wake.set()

    async def _is_large(self) -> bool:
        try:
            return await self._table.count_rows() >= _LARGE_ROWS
        except (OSError, RuntimeError, ValueError):
            return False  # the maintenance itself will fail in the same way, and log it

    async def _optimize(self) -> None:
        table = self._table
        try:
            # Compaction would remap this index tag by tag, which takes many times as long.
            if self._commits and await table.count_rows() >= _REBUILD_ROWS:
                for index in await table.list_indices():
                    if index.columns == ["tags"]:
                        await table.drop_index(index.name)
            await table.optimize(
                cleanup_older_than=timedelta(seconds=_KEEP_SECONDS),
                compaction_options={
                    "target_rows_per_fragment": _FRAGMENT_ROWS,
                    "materialize_deletions_threshold": 0,  # what was deleted leaves the disk
                },
            )
        finally:
            await create_indexes(table)

    async def _train_vector_index(self) -> None:
        """Rebuild the vector index when the rows have quadrupled, and outgrown its partitions."""
        table = self._table
        rows = await table.count_rows()
        if rows < _QUANTIZE_ROWS or "vector" not in (await table.schema()).names:
            return
        tier = ((rows // _QUANTIZE_ROWS).bit_length() + 1) // 2
        old = [i.name for i in await table.list_indices() if i.name.startswith(_VECTOR_INDEX)]
        if any(int(name.removeprefix(_VECTOR_INDEX)) >= tier for name in old):
            return
        await table.create_index("vector", config=IvfRq("dot"), name=f"{_VECTOR_INDEX}{tier}")
        for name in old:
            await table.drop_index(name)
