"""Listing the files to index under some paths, for rag:index and, on the host, `towline index`."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import stat

from sandbox.in_box import Channel, InvalidParams, children, run_in_fork, wire
from sandbox.server.backends.resources.files.in_box.globs import (
    GENERATED,
    MARKS_OF_GENERATED,
    glob_matcher,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    Entry = tuple[str, int, str]

_WILD_PART = re.compile(r"(?<![^/])[^/]*[*?[{][^/]*")
_NO_MATCH = "nothing matches it. `*` stays within one folder, and `**/` reaches into all below"


async def list_files(channel: Channel, paths: list[str], limit: int) -> None:
    """Stream the first entries of `walk` as JSON. Paths in the workspace are relative."""
    children.enter_workspace()
    listing = await run_in_fork(lambda: _listing(paths, limit))
    for start in range(0, len(listing), wire.CHUNK_BYTES):
        await channel.send(listing[start : start + wire.CHUNK_BYTES])


def _listing(paths: list[str], limit: int) -> bytes:
    here = os.path.join(os.getcwd(), "")
    entries = [
        (path[len(here) :] if path.startswith(here) else path, size, reason)
        for path, size, reason in itertools.islice(walk(paths), limit)
    ]
    return json.dumps(entries).encode()


def walk(paths: Iterable[str]) -> Iterator[Entry]:
    """Yield (absolute path, size, reason to skip it or ""), once a file, in a fixed order.

    A path that was named is always taken. Inside folders and among a glob's matches, hidden names
    (where secrets live), generated folders and links (which may loop, or lead anywhere) are not.
    """
    seen: set[str] = set()
    for written in paths:
        for path, size, reason in _expand(os.path.expanduser(written), seen):
            readable = os.fsencode(path).decode(errors="replace")
            yield readable, size, reason if readable == path else "its name is not UTF-8; rename it"


def _expand(path: str, seen: set[str]) -> Iterator[Entry]:
    """The entries for one path as it was written, which may be a glob."""
    # `[id]` may well be the name of a file or a folder.
    parts = (part for part in _WILD_PART.finditer(path) if not os.path.lexists(path[: part.end()]))
    if not (wild := next(parts, None)):
        yield from _tree(os.path.abspath(path), seen)
        return
    cut = wild.start()
    folder, glob = os.path.abspath(path[:cut]), path[cut:].rstrip("/")
    depth = math.inf if "**" in glob else glob.count("/")
    reason = _NO_MATCH
    try:
        for match, obstacle in _matches(folder, "", glob_matcher("./" + glob), depth):
            if obstacle:
                yield match, 0, obstacle
            else:
                reason = ""
                yield from _tree(match, seen)
    except (OSError, ValueError, InvalidParams) as error:
        reason = _describe(error)
    if reason:
        yield os.path.abspath(path), 0, reason


def _matches(
    folder: str, prefix: str, wanted: Callable[[str], object], depth: float
) -> Iterator[tuple[str, str]]:
    """What a glob matches and the folders that it doesn't enter, with any reason to skip them."""
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if wanted(prefix + name):
            yield path, _reason_to_skip(path)
        elif depth and os.path.isdir(path):
            try:
                if reason := _reason_to_skip(path):
                    yield path, reason
                else:
                    yield from _matches(path, f"{prefix}{name}/", wanted, depth - 1)
            except OSError as error:
                yield path, _describe(error)


def _tree(root: str, seen: set[str]) -> Iterator[Entry]:
    """The entries for a file, or for everything below a folder."""
    pending = [root]
    while pending:
        path = pending.pop()
        if path != root and (reason := _reason_to_skip(path)):
            yield path, 0, reason
        elif path not in seen:
            seen.add(path)
            try:
                status = os.stat(path)
                if stat.S_ISDIR(status.st_mode):
                    names = sorted(os.listdir(path), reverse=True)
                    pending += [os.path.join(path, name) for name in names]
                elif stat.S_ISREG(status.st_mode):
                    yield path, status.st_size, ""
                else:
                    yield path, 0, "not a regular file"
            except (OSError, ValueError) as error:
                yield path, 0, _describe(error)


def _reason_to_skip(path: str) -> str:
    name = os.path.basename(path)
    if name.startswith("."):
        return "hidden; name it in the paths to index it"
    if os.path.islink(path):
        return "a symbolic link; name it in the paths to index it"
    if name in GENERATED or any(os.path.exists(f"{path}/{mark}") for mark in MARKS_OF_GENERATED):
        return "generated; name it in the paths to index it"
    return ""


def _describe(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
