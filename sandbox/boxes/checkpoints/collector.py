"""A program that deletes the store's unused items, and outlives a killed gateway to do so.

Usage: collector.py STORE

Each line on stdin names a token's folder, an owner's, and some of the owner's items. A line on
stdout answers with those that were unused, and no longer count. At its start, and when stdin ends,
it does every item.
"""

import fcntl
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby

#: An item's name: its owner's key, its number in hexadecimal, and its size in bytes.
ITEM = re.compile(r"([0-9a-f]{32})-([0-9a-f]{15})-(\d+)")
_DISCARDED = "discarded-"
#: Seconds for a dead gateway's locks to be released, and its boxes and copies to end.
_SETTLE_SECONDS = 0.1


def main(store: str) -> None:
    with ThreadPoolExecutor(1) as deleter, suppress(BrokenPipeError):
        for token in _discard_all(store):
            deleter.submit(_delete_discarded, store, token)
        for line in sys.stdin:
            token, owner, *items = line.split()
            discarded = {}
            with suppress(FileNotFoundError):
                discarded = _discard_unused(store, token, owner, items)
                deleter.submit(_delete, store, token, list(discarded.values()))
            print(*discarded, flush=True)
    time.sleep(_SETTLE_SECONDS)
    for token in _discard_all(store):
        _delete_discarded(store, token)


def _discard_all(store: str) -> list[str]:
    tokens = [name for name in os.listdir(store) if os.path.isdir(f"{store}/{name}/items")]
    for token in tokens:
        items = filter(ITEM.fullmatch, sorted(os.listdir(f"{store}/{token}/items")))
        for owner, own in groupby(items, lambda item: item.split("-")[0]):
            _discard_unused(store, token, owner, own)
    return tokens


def _discard_unused(
    store: str, token: str, owner: str, candidates: Iterable[str]
) -> dict[str, str]:
    """Set aside those of an owner's items that no record names and no gateway has locked.

    Return the new name of each.

    Whoever writes a record holds its items' locks until then, so records are read after locking.
    """
    items, records = f"{store}/{token}/items", f"{store}/{token}/{owner}"
    named, unused, discarded = _named_items(records), set(), {}
    with open(f"{store}/locks", "r+b") as locks:
        for item in map(ITEM.fullmatch, candidates):
            if item and item[0] not in named:
                with suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(item[2], 16))
                    unused.add(item[0])
        for name in unused and unused - _named_items(records):
            with suppress(FileNotFoundError):
                new_name = f"{_DISCARDED}{os.urandom(8).hex()}"
                os.rename(f"{items}/{name}", f"{items}/{new_name}")
                discarded[name] = new_name
    return discarded


def _named_items(records: str) -> set[str]:
    """Found by pattern, so that a record in a later release's format keeps its items too."""
    found: set[str] = set()
    for name in os.listdir(records) if os.path.exists(records) else ():
        with suppress(FileNotFoundError), open(f"{records}/{name}", encoding="latin-1") as file:
            found.update(item[0] for item in ITEM.finditer(file.read()))
    return found


def _delete_discarded(store: str, token: str) -> None:
    names = os.listdir(f"{store}/{token}/items")
    _delete(store, token, [name for name in names if name.startswith(_DISCARDED)])


def _delete(store: str, token: str, names: list[str]) -> None:
    items = f"{store}/{token}/items"
    for start in range(0, len(names), 1000):
        subprocess.run(["rm", "-rf", "--", *names[start : start + 1000]], cwd=items)


if __name__ == "__main__":
    main(sys.argv[1])
