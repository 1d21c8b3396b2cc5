"""Running a function in a worker process, which cancelling kills."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar, TypeVarTuple, cast

import anyio
import anyio.to_process

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def run_in_worker(function: Callable[[*Args], T], *args: *Args) -> T:
    """The caller limits how many run at once. Raises BrokenWorkerProcess if the worker dies."""
    gate = cast(anyio.CapacityLimiter, _with_a_worker_idle())
    return await anyio.to_process.run_sync(function, *args, cancellable=True, limiter=gate)


@asynccontextmanager
async def _with_a_worker_idle() -> AsyncIterator[None]:
    """anyio loses track of a worker whose start is cancelled, so one is started under a shield.

    This stands in for the limiter, as nothing can come between that and taking a worker.
    """
    with anyio.CancelScope(shield=True):
        await anyio.to_process.run_sync(int, limiter=anyio.CapacityLimiter(1))
    yield
