"""The lock of a shell or an interpreter."""

from __future__ import annotations

from sandbox.in_box import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine
    from typing import Any, TypeVar

    T = TypeVar("T")


class Lock:
    """Admits one piece of work at a time. The work outlives a cancelled caller, to clean up."""

    def __init__(self) -> None:
        self._taken = False

    def is_free(self) -> bool:
        return not self._taken

    async def wait(self) -> None:
        while self._taken:
            await loop.wait(self.is_free)

    def take(self, work: loop.Task, on_failure: Callable[[Exception], object]) -> None:
        """Hold the lock while work runs in a task of its own. The lock must be free."""

        async def work_to_the_end() -> None:
            try:
                await work
            except Exception as error:
                on_failure(error)
            finally:
                self._taken = False

        self._taken = True
        loop.start(work_to_the_end())

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Like `take`, and return the work's result or raise its failure."""
        results: list[T] = []
        failures: list[Exception] = []

        async def keep_result() -> None:
            results.append(await work)

        self.take(keep_result(), on_failure=failures.append)
        await loop.wait(lambda: results or failures)
        if failures:
            raise failures[0]
        return results[0]

    def when_free(self, action: Callable[[], object]) -> None:
        async def wait_and_act() -> None:
            await self.wait()
            action()

        loop.start(wait_and_act())
