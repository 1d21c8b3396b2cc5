"""The lock of a shell or an interpreter."""

from __future__ import annotations

from sandbox.in_box import loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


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

    def when_free(self, action: Callable[[], object]) -> None:
        async def wait_and_act() -> None:
            await self.wait()
            action()

        loop.start(wait_and_act())
