"""Lists the files to index under some paths. It runs in a box, and for `towline index`."""

from __future__ import annotations

import itertools
import json
import os
import stat
import sys
from typing import Iterable, Iterator

_GENERATED = ("node_modules", "__pycache__")


def walk(paths: Iterable[str]) -> Iterator[tuple[str, int, str]]:
    """Yield (absolute path, size, reason to skip it or ""), once a file, in a fixed order.

    A path that was named is always taken. Inside folders, hidden names (where secrets live),
    generated folders and links (which may loop, or lead anywhere) are not.
    """
    seen = set()
    for root in paths:
        pending = [(os.path.abspath(os.path.expanduser(root)), True)]
        while pending:
            path, named = pending.pop()
            size, reason = 0, "" if named else _reason_to_pass(path)
            if not reason:
                if path in seen:
                    continue
                seen.add(path)
                try:
                    status = os.stat(path)
                    if stat.S_ISDIR(status.st_mode):
                        names = sorted(os.listdir(path), reverse=True)
                        pending += [(os.path.join(path, name), False) for name in names]
                        continue
                    size = status.st_size
                    reason = "" if stat.S_ISREG(status.st_mode) else "not a regular file"
                except (OSError, ValueError) as error:
                    reason = getattr(error, "strerror", None) or str(error)
            legible = os.fsencode(path).decode(errors="replace")
            yield legible, size, reason if legible == path else "its name is not UTF-8; rename it"


def _reason_to_pass(path: str) -> str:
    name = os.path.basename(path)
    if name.startswith("."):
        return "hidden; name it in the paths to index it"
    if name in _GENERATED:
        return "generated; name it in the paths to index it"
    if os.path.islink(path):
        return "a symbolic link; name it in the paths to index it"
    return ""


if __name__ == "__main__":
    wanted, limit = json.load(sys.stdin)
    # Inside the workspace, ids are relative: they are the same in every session.
    here = os.path.join(os.getcwd(), "")
    json.dump(
        [
            (path[len(here) :] if path.startswith(here) else path, size, reason)
            for path, size, reason in itertools.islice(walk(wanted), limit)
        ],
        sys.stdout,
    )
