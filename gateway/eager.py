"""Running a coroutine in the current task, and learning whether it had to wait."""

import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any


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
