"""The boxes that a periodic check looks after. With none, it sleeps."""

from typing import TypeVar

import anyio

from sandbox.concurrency.notifier import Notifier

T = TypeVar("T")

#: A check that began at once would compete with the start of the box that woke it.
_SECONDS_TO_START = 0.03


class WatchList(set[T]):
    """A set that can be waited on until it has a member."""

    def __init__(self) -> None:
        self._added = Notifier()

    def add(self, member: T) -> None:
        super().add(member)
        self._added.notify()

    async def wait_for_any(self) -> None:
        while not self:
            await self._added.wait()
            await anyio.sleep(_SECONDS_TO_START)
