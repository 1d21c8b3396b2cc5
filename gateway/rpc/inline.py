"""`InlineRunner`, which runs job after job in one task for as long as none has to wait.

The plain way to serve calls side by side is a task and a cancel scope for each. Those cost about
18 and 6 microseconds, where all the rest of a quick call takes about 5. So the runner's task
fetches a job and runs it on the spot, stepping the coroutine by hand to see whether it waits:

- If it ends without waiting, nothing could have cancelled it. The task and its cancel scope go on
  to the next job.
- At its first wait, a new task takes over the fetching. The old task and its scope now belong to
  that job alone, and end with it.

Either way the job sees what it would in a task of its own, including its own copy of the context
variables. Jobs begin strictly in the order in which they were fetched.
"""

import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context, copy_context
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

Job = TypeVar("Job")
Step = Coroutine[Any, Any, None]

#: How long jobs that never wait are run before other tasks get a turn.
_TIME_SLICE = 0.001


class InlineRunner(Generic[Job]):
    """Runs jobs concurrently, until `tasks` is cancelled.

    Args:
        fetch: Waits for the next job. It may return None, to be called again.
        run: Does a job. It is given a scope that it may have cancelled, until it returns.
        finish: Follows `run`, also if that was cancelled through its scope.
        on_wait: Is told when a job first waits, in `run` or in `finish`.
    """

    def __init__(
        self,
        tasks: TaskGroup,
        fetch: Callable[[], Awaitable[Job | None]],
        run: Callable[[Job, anyio.CancelScope], Step],
        finish: Callable[[Job], Step],
        on_wait: Callable[[Job], None],
    ) -> None:
        self._tasks = tasks
        self._fetch = fetch
        self._run = run
        self._finish = finish
        self._on_wait = on_wait

    def start(self) -> None:
        """Start fetching. Call it once."""
        self._tasks.start_soon(self._serve, name="calls")

    async def _serve(self) -> None:
        is_fetching = True
        job: Job | None = None

        def hand_over() -> None:
            nonlocal is_fetching
            is_fetching = False
            assert job is not None
            self._on_wait(job)
            self.start()

        async def run_and_finish(job: Job) -> None:
            await self._run(job, scope)
            if not scope.cancel_called:
                await self._finish(job)

        slice_ends = time.monotonic() + _TIME_SLICE
        with anyio.CancelScope() as scope:
            while is_fetching and not scope.cancel_called:
                if time.monotonic() > slice_ends:
                    await anyio.lowlevel.checkpoint()
                    slice_ends = time.monotonic() + _TIME_SLICE
                if (job := await self._fetch()) is None:
                    continue
                step, context = run_and_finish(job), copy_context()
                try:
                    awaited = context.run(step.send, None)
                except StopIteration:
                    continue
                hand_over()
                await _carry_on(step, context, awaited)
        if job is not None and scope.cancel_called:
            if is_fetching:  # it cancelled itself without waiting, which has spent the scope
                hand_over()
            await self._finish(job)


@types.coroutine
def _carry_on(step: Step, context: Context, awaited: Any) -> Generator[Any, Any, None]:
    """Do what `await step` does, in a context, for a step that has yielded `awaited` already."""
    try:
        while True:
            try:
                outcome = yield awaited
            except BaseException as error:
                awaited = context.run(step.throw, error)
            else:
                awaited = context.run(step.send, outcome)
    except StopIteration:
        return
