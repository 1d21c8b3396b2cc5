"""Tasks that outlive the call that started them."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVarTuple

import anyio
from anyio import TaskHandle
from anyio.abc import TaskGroup

logger = logging.getLogger(__name__)

Args = TypeVarTuple("Args")

_FIRST_RESTART_DELAY = 0.1
_LONGEST_RESTART_DELAY = 30.0


def is_failure(error: BaseException) -> bool:
    """Tell a fault from a real cancellation. Plugins call `sys.exit`, and leak CancelledErrors."""
    if isinstance(error, Exception | SystemExit):
        return True
    return not isinstance(error, GeneratorExit) and anyio.current_effective_deadline() != -math.inf


class Background:
    """A task group in which a failure is logged and harms no other task."""

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._running: set[TaskHandle[None]] = set()

    def start(
        self, function: Callable[[*Args], Awaitable[object]], *args: *Args
    ) -> TaskHandle[None]:
        """Run `function(*args)`. The handle has `cancel()` and `await wait()`."""

        async def guarded() -> None:
            try:
                await function(*args)
            except BaseException as error:
                if not is_failure(error):
                    raise
                logger.exception("A background task failed")
            finally:
                self._running.discard(task)

        task = self._group.create_task(guarded(), name=getattr(function, "__qualname__", None))
        self._running.add(task)
        return task

    def keep_running(
        self, function: Callable[[*Args], Awaitable[object]], *args: *Args
    ) -> TaskHandle[None]:
        """Like `start`, for a long-lived task: after a failure it is started again, with backoff.

        It ends when `function` returns, or when it is cancelled.
        """
        return self.start(_restart_on_failure, function, args)

    async def wait_until_idle(self) -> None:
        while self._running:
            await next(iter(self._running)).wait()


async def _restart_on_failure(
    function: Callable[..., Awaitable[object]], args: tuple[object, ...]
) -> None:
    delay = _FIRST_RESTART_DELAY
    while True:
        began = anyio.current_time()
        try:
            await function(*args)
            return
        except BaseException as error:
            if not is_failure(error):
                raise
            if anyio.current_time() - began > _LONGEST_RESTART_DELAY:  # it had recovered
                delay = _FIRST_RESTART_DELAY
            name = getattr(function, "__qualname__", function)
            logger.exception("The background task %s failed, and restarts in %g s", name, delay)
        await anyio.sleep(delay)
        delay = min(delay * 2, _LONGEST_RESTART_DELAY)


@asynccontextmanager
async def open_background() -> AsyncIterator[Background]:
    """Yield a Background whose tasks are cancelled when the block ends."""
    async with anyio.create_task_group() as group:
        yield Background(group)
        group.cancel_scope.cancel()


async def import_off_loop(name: str) -> None:
    """Import a heavy module in a thread, so that importing it again is instant."""
    await anyio.to_thread.run_sync(__import__, name)
