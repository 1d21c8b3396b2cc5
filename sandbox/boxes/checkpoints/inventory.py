"""What a token's owners have stored, remembered so that no checkpoint is slower than the last."""

import threading
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from sandbox.boxes.checkpoints.records import item_number, item_owner, item_size, list_items

#: A listing is good for this many seconds, or this many times as long as it took.
_LEAST_SECONDS, _REST = 1, 50


class Inventory:
    """A listing of one folder of items, with this gateway's changes since. Its methods block.

    It misses only what other replicas do, until it lists the folder again.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._good_until = 0.0
        self._items: set[str] = set()
        self._by_number: dict[int, str] = {}
        self._usage: Counter[str] = Counter()

    def usage(self, owner: str) -> tuple[int, int]:
        """The bytes of the owner with this key, and of all the token's owners."""
        with self._lock:
            self._list_if_due()
            return self._usage[owner], self._usage.total()

    def find(self, number: int) -> str | None:
        """The name of the item with this number, which the caller holds, if there is one."""
        with self._lock:
            self._list_if_due()
            item = self._by_number.get(number)
        return item if item and (self._folder / item).exists() else None

    def list_anew(self, owner: str) -> list[str]:
        """Return all of an owner's items."""
        with self._lock:
            self._list()
            return [item for item in self._items if item_owner(item) == owner]

    def add(self, item: str) -> None:
        with self._lock:
            self._add(item)

    def remove(self, items: Iterable[str]) -> None:
        with self._lock:
            for item in self._items.intersection(items):
                self._items.remove(item)
                self._by_number.pop(item_number(item), None)
                self._usage[item_owner(item)] -= item_size(item)

    def _add(self, item: str) -> None:
        if item not in self._items:
            self._items.add(item)
            self._by_number[item_number(item)] = item
            self._usage[item_owner(item)] += item_size(item)

    def _list_if_due(self) -> None:
        if time.monotonic() > self._good_until:
            self._list()

    def _list(self) -> None:
        began = time.thread_time()
        items = list_items(self._folder)
        self._items, self._by_number, self._usage = set(), {}, Counter()
        for item in items:
            self._add(item)
        rest = _REST * (time.thread_time() - began)
        self._good_until = time.monotonic() + max(rest, _LEAST_SECONDS)
