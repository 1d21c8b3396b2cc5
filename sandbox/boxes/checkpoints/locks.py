"""Locks that hold across gateways, and that the kernel releases if one is killed.

Each is one byte of one empty file, so any number of them take a single descriptor. They are POSIX
locks, which network filesystems have too. A process must open that file only once.
"""

import fcntl
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import anyio

from sandbox.boxes.checkpoints.records import item_number

#: Items have the numbers below this, and workspaces those above.
ITEM_NUMBERS = 2**60
RETRY_SECONDS = 0.01


class Locks:
    """This process's locks, by number. Making it blocks."""

    def __init__(self, store: Path) -> None:
        self._file = os.open(store / "locks", os.O_RDWR | os.O_CREAT, 0o600)
        self._holders: Counter[int] = Counter()
        self._exclusive: set[int] = set()

    def close(self) -> None:
        os.close(self._file)

    def has(self, number: int) -> bool:
        return number in self._holders

    def try_acquire(self, number: int, *, exclusive: bool = False) -> bool:
        if number in self._exclusive or (exclusive and number in self._holders):
            return False
        if number not in self._holders:
            kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            try:
                fcntl.lockf(self._file, kind | fcntl.LOCK_NB, 1, number)
            except (BlockingIOError, PermissionError):
                return False
        self._holders[number] += 1
        if exclusive:
            self._exclusive.add(number)
        return True

    def release(self, number: int) -> None:
        self._holders[number] -= 1
        if not self._holders[number]:
            del self._holders[number]
            self._exclusive.discard(number)
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, number)


class Holds:
    """Items that are kept from the collector, until `drop`.

    Args:
        on_free: Is then told of those that nothing else in this gateway holds.
    """

    def __init__(self, locks: Locks, on_free: Callable[[list[str]], None]) -> None:
        self._locks, self._on_free = locks, on_free
        self._items: list[str] = []

    async def add(self, items: Iterable[str]) -> None:
        """Hold items. Unless they were held already, check afterwards that they still exist."""
        for item in items:
            number = item_number(item)
            while not self._locks.try_acquire(number):  # noqa: ASYNC110 (a collector has it)
                await anyio.sleep(RETRY_SECONDS)
            self._items.append(item)

    def drop(self) -> None:
        items, self._items = self._items, []
        for item in items:
            self._locks.release(item_number(item))
        if free := [item for item in items if not self._locks.has(item_number(item))]:
            self._on_free(free)
