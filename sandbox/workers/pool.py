"""The pool of workers. Sessions take turns, and never share a worker."""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import RunVar

from sandbox.context import current_session_id
from sandbox.workers.budget import Budget
from sandbox.workers.worker import Worker, WorkerCrashed
from schemas.errors import OverLimit, TimedOut

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: How long a worker waits for its session's next job. A new one costs a few milliseconds.
IDLE_SECONDS = 5


async def run_in_worker(
    function: Callable[[*Args], T],
    *args: *Args,
    returns: type[T],
    max_bytes: int,
    timeout: float,
    doing: str,
    preload: Callable[[], object] | None = None,
) -> T:
    """Return `function(*args)`, computed in a confined process. Cancelling kills the process.

    A job that fails in a small worker may have lacked memory, and runs again in a large one.

    Args:
        function: A function at the top level of a module. A ToolError that it raises is passed on.
        returns: The type that its result is checked against.
        max_bytes: The largest result to accept, as MessagePack.
        timeout: Seconds that it may run. Waiting for a free worker doesn't count.
        doing: How error messages start, such as "Reading the document".
        preload: Imports all that the function needs, since a worker can open no file. It runs
            once, before any such worker is forked, and must start no thread.

    Raises:
        TimedOut: It ran for longer than `timeout`.
        OverLimit: It needs more memory than the largest worker has.
        WorkerCrashed: It died, raised another exception or sent a wrong reply.
    """
    return await _pool().run(_Job(function, preload, args, returns, max_bytes, timeout, doing))


async def describe_workers() -> tuple[bool, list[str]]:
    """Start a worker, and tell `towline doctor` whether it is fully confined, and how."""
    budget = _pool().budget
    worker = await Worker.start(int, None, budget.small_bytes)
    worker.kill()
    return worker.protections.seccomp, [
        worker.protections.describe(),
        f"at most {budget.small_workers} of {budget.small_bytes >> 20} MiB "
        f"and {budget.large_workers} of {budget.large_bytes >> 20} MiB",
    ]


@dataclass
class _Job(Generic[T]):
    """One call of `run_in_worker`, and the time that its attempts have taken."""

    function: Callable[..., T]
    preload: Callable[[], object] | None
    args: tuple[object, ...]
    returns: type[T]
    max_bytes: int
    timeout: float
    doing: str
    seconds_used: float = 0

    async def run_on(self, worker: Worker) -> T:
        """Run the job in what is left of its time. The worker is killed unless it succeeds."""
        began = anyio.current_time()
        try:
            with anyio.move_on_after(self.timeout - self.seconds_used):
                return await worker.run(self.args, self.returns, self.max_bytes)
            raise TimedOut(f"{self.doing} took longer than {self.timeout:g} s.")
        except BaseException:
            worker.kill()
            raise
        finally:
            self.seconds_used += anyio.current_time() - began


class _Pool:
    """An event loop's workers, kept within a `Budget`."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._small = anyio.Semaphore(budget.small_workers, fast_acquire=True)
        self._large = anyio.Semaphore(budget.large_workers)
        self._session_locks: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()
        #: Small workers by session and function, oldest first. They count against the budget.
        self._idle: dict[Hashable, tuple[Worker, asyncio.TimerHandle]] = {}

    async def run(self, job: _Job[T]) -> T:
        # A job of no known session shares nothing with any other.
        session = current_session_id.get() or object()
        # With one job of each session in line, first come, first served is round robin.
        async with self._session_locks.setdefault(session, anyio.Lock(fast_acquire=True)):
            with suppress(MemoryError, WorkerCrashed):
                return await self._run_small(job, session)
            return await self._run_large(job)

    async def _run_small(self, job: _Job[T], session: Hashable) -> T:
        key = session, job.function
        async with self._small:
            if key in self._idle:
                worker = self._take_idle(key)
            else:
                while len(self._idle) > self._small.value:
                    self._retire(next(iter(self._idle)))
                worker = await Worker.start(job.function, job.preload, self.budget.small_bytes)
            result = await job.run_on(worker)
            if isinstance(session, str):
                timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, key)
                self._idle[key] = worker, timer
            else:
                worker.kill()
            return result

    async def _run_large(self, job: _Job[T]) -> T:
        memory = f"{self.budget.large_bytes >> 20} MiB of memory"
        async with self._large:
            worker = await Worker.start(job.function, job.preload, self.budget.large_bytes)
            try:
                return await job.run_on(worker)
            except MemoryError:
                raise OverLimit(f"{job.doing} needs more than the limit of {memory}.") from None
            except WorkerCrashed as crash:
                raise WorkerCrashed(
                    f"{job.doing} failed ({crash}): it is damaged, or needs more than {memory}."
                ) from None
            finally:
                worker.kill()

    def _take_idle(self, key: Hashable) -> Worker:
        worker, timer = self._idle.pop(key)
        timer.cancel()
        return worker

    def _retire(self, key: Hashable) -> None:
        self._take_idle(key).kill()


_current: RunVar[_Pool] = RunVar("workers")


def _pool() -> _Pool:
    if _current.get(None) is None:
        _current.set(_Pool(Budget.of_this_host()))
    return _current.get()
