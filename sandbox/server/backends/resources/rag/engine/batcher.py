"""Does concurrent callers' work together, without making a lone caller wait."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

import anyio

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Batch(Generic[Item, Result]):
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.results: Sequence[Result] = ()
        self.error: Exception | None = None
        self.done = anyio.Event()


class Batcher(Generic[Item, Result]):
    """Runs `work` on batches. A batch is whatever arrived while the one before it was running."""

    def __init__(self, work: Callable[[list[Item]], Awaitable[Sequence[Result]]]) -> None:
        self._work = work
        self._turn = anyio.Lock(fast_acquire=True)
        self._filling: _Batch[Item, Result] | None = None

    async def __call__(self, items: Sequence[Item]) -> Sequence[Result]:
        leads = self._filling is None
        batch = self._filling = self._filling or _Batch()
        first = len(batch.items)
        batch.items += items
        if leads:
            # The others depend on this caller now, even if it is cancelled.
            with anyio.CancelScope(shield=True):
                async with self._turn:
                    self._filling = None
                    try:
                        batch.results = await self._work(batch.items)
                    except Exception as error:
                        batch.error = error
                    batch.done.set()
        else:
            await batch.done.wait()
        if batch.error and len(items) < len(batch.items):
            # Another caller's item may be the cause, and the error may quote it.
            return await self._work(list(items))
        if batch.error:
            raise batch.error
        return batch.results[first : first + len(items)]
