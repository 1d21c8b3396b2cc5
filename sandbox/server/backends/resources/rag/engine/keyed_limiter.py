"""A limit on concurrency for each of any number of keys."""

from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import anyio

Key = TypeVar("Key", bound=Hashable)


class KeyedLimiter(Generic[Key]):
    """Up to `capacity` tasks hold one key at a time. A key that nobody wants takes no memory."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._semaphores: dict[Key, anyio.Semaphore] = {}
        self._users: Counter[Key] = Counter()

    @asynccontextmanager
    async def hold(self, key: Key) -> AsyncIterator[None]:
        if key not in self._semaphores:
            self._semaphores[key] = anyio.Semaphore(self._capacity)
        self._users[key] += 1
        try:
            async with self._semaphores[key]:
                yield
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._semaphores[key]
