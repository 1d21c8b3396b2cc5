"""`Gate`, which holds a session's new calls back while the session as a whole is being changed."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from sandbox.concurrency.notifier import Notifier


class Gate:
    """Lets calls through in order of arrival. One that has passed may close it on those behind."""

    def __init__(self) -> None:
        self._is_closed = False
        self._queue = anyio.Lock(fast_acquire=True)
        self._opened = Notifier()

    @property
    def is_clear(self) -> bool:
        """Whether a call may go ahead without `wait`."""
        return not (self._is_closed or self._queue.locked())

    async def wait(self) -> None:
        async with self._queue:
            while self._is_closed:
                await self._opened.wait()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Hold later calls back. Enter it before the call's first wait, or some may get ahead."""
        self._is_closed = True
        try:
            yield
        finally:
            self._is_closed = False
            self._opened.notify()
