"""Running call after call in one task, as a task or a cancel scope costs more than a quick call."""

import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Self

import anyio


@types.coroutine
def waited_for(
    work: Coroutine[Any, Any, None], before_first_wait: Callable[[], object]
) -> Generator[Any, Any, bool]:
    """Await `work`, and return whether it ever yielded to the event loop."""
    try:
        awaited = work.send(None)
    except StopIteration:
        return False
    before_first_wait()
    try:
        while True:
            try:
                outcome = yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(outcome)
    except StopIteration:
        return True


class ReentrantScope:
    """A cancel scope that costs nothing to enter again.

    A task enters it once around all its calls, and each call enters it again. Cancelling it ends
    the innermost block, and then it is spent.
    """

    def __init__(self) -> None:
        self.cancel_called = False
        self._scope = anyio.CancelScope()
        self._depth = 0

    def cancel(self) -> None:
        self.cancel_called = True
        self._scope.cancel()

    def __enter__(self) -> Self:
        if not self._depth:
            self._scope.__enter__()
        self._depth += 1
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if not self._depth:  # an inner block was cancelled, and has left for both
            return False
        self._depth = 0 if self.cancel_called else self._depth - 1
        return not self._depth and self._scope.__exit__(kind, error, traceback)
