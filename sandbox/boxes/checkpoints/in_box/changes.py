"""Finding what has changed in a tree of files, from two scans of it and without reading them."""

from __future__ import annotations

import marshal
import os
import stat
import time

from sandbox.in_box import OverLimit

from .cursor import Cursor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from .cursor import Path

    #: A file's mode, inode, number of links, size, mtime and ctime. Any change changes one.
    Signature = tuple[int, ...]

MODE, INODE, LINKS, SIZE, MTIME, CTIME = range(6)
#: What overlayfs leaves in a layer to hide a file of the layers below.
WHITEOUT = (stat.S_IFCHR, 0, 1, 0, 0, 0)
#: The mark of a directory that hides the one below it. Any other mark is an overlayfs redirect:
#: the name or absolute path that the directory has in the layers below.
OPAQUE = "."

MAX_DEPTH = 2048
#: The most names in the paths of all directories together. It bounds the memory of a scan.
_MAX_NAMES = 20_000_000
_CLOCK_REALTIME_COARSE = 5
_SECOND = 10**9


def file_clock() -> int:
    """Now, in nanoseconds. No file that changes from now on gets an earlier ctime."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


class Scan:
    """The files of a tree at one moment.

    Args:
        born: A time. Where a directory was not scanned, its files older than this were there.
    """

    def __init__(self, born: int = 0) -> None:
        self.born = born
        #: Each directory's entries. Directories come before those inside them.
        self.directories: dict[Path, dict[str, Signature]] = {}
        self.marks: dict[Path, str] = {}

    def dumps(self) -> bytes:
        return marshal.dumps((self.born, self.directories, self.marks))

    @classmethod
    def loads(cls, data: bytes) -> Scan:
        loaded = cls()
        loaded.born, loaded.directories, loaded.marks = marshal.loads(data)
        return loaded

    def add(
        self, root: str, start: Path = (), mounts: Collection[Path] = (), overlay: str = ""
    ) -> Scan:
        """Scan the directories from `start` down.

        Args:
            mounts: What to leave out.
            overlay: How the names of overlayfs's attributes begin, if the tree is a layer.
        """
        pending, names = [start], 0
        with Cursor(root) as cursor:
            while pending:
                path = pending.pop()
                names += len(path)
                if len(path) > MAX_DEPTH or names > _MAX_NAMES:
                    raise OverLimit(
                        f"The directories in /{'/'.join(path[:3])} are nested too deep to be "
                        f"saved. The limit is {MAX_DEPTH} levels, and less for very many."
                    )
                try:
                    entries = _list(cursor.move(path))
                except (PermissionError, FileNotFoundError):  # another user's, or just deleted
                    continue
                for mount in mounts:
                    if mount[:-1] == path:
                        entries.pop(mount[-1], None)
                self.directories[path] = entries
                if overlay and path and (mark := _mark(cursor.fd, overlay)):
                    self.marks[path] = mark
                pending += [(*path, n) for n, entry in entries.items() if stat.S_ISDIR(entry[MODE])]
        return self

    def distrust(self, mapped: Collection[str]) -> None:
        """Have the files that can change with no new ctime differ from any later scan.

        Those are files changed within this tick of the clock, and those with a name in `mapped`,
        which programs write through memory. Call this before the tree can change again.
        """
        now = file_clock()
        this_second = now - now % _SECOND  # for filesystems that keep no fractions
        for entries in self.directories.values():
            for name, entry in entries.items():
                if entry[CTIME] >= now or entry[CTIME] == this_second or name in mapped:
                    entries[name] = (*entry, 0)


def _list(directory: int) -> dict[str, Signature]:
    entries: dict[str, Signature] = {}
    for name in os.listdir(directory):
        try:
            s = os.lstat(name, dir_fd=directory)
        except FileNotFoundError:
            continue
        signature = (s.st_mode, s.st_ino, s.st_nlink, s.st_size, s.st_mtime_ns, s.st_ctime_ns)
        entries[name] = WHITEOUT if stat.S_ISCHR(s.st_mode) and not s.st_rdev else signature
    return entries


def _mark(directory: int, overlay: str) -> str | None:
    names = os.listxattr(directory)
    if f"{overlay}opaque" in names and os.getxattr(directory, f"{overlay}opaque") == b"y":
        return OPAQUE
    if f"{overlay}redirect" in names:
        return os.fsdecode(os.getxattr(directory, f"{overlay}redirect"))
    return None


class Change:
    """What has changed in one directory, not counting the directories inside it."""

    def __init__(self, path: Path, mark: str | None = None) -> None:
        self.path, self.mark = path, mark
        #: The names of its new and changed files, and of those that have gone.
        self.written: list[str] = []
        self.removed: list[str] = []
        #: If it isn't known which have gone: all the names that it has.
        self.only: list[str] | None = None


class Renamed(Exception):
    """A directory of a lower layer has moved. That can be told only against those layers."""


def compare(before: Scan, now: Scan) -> list[Change]:
    """The changed directories and those above them, each before the ones inside it."""
    changes: dict[Path, Change] = {}
    needed: set[Path] = set()
    replaced: set[Path] = set()
    unscanned: set[Path] = set()
    for path, entries in now.directories.items():
        change = changes[path] = Change(path)
        mark, old = now.marks.get(path), before.directories.get(path)
        if path[:-1] in replaced or mark != before.marks.get(path):
            if mark not in (None, OPAQUE) and before.directories:
                raise Renamed
            change.mark, old = mark or (OPAQUE if path in before.marks else None), {}
            replaced.add(path)
        if old is None and before.born and (not path or path[:-1] in unscanned):
            unscanned.add(path)
            different = [name for name in entries if entries[name][CTIME] >= before.born]
            if not path or path in needed:
                change.only = list(entries)
        else:
            old = old or {}
            different = [name for name in entries if entries[name] != old.get(name)]
            change.removed = [name for name in old if name not in entries]
        for name in different:
            if stat.S_ISDIR(entries[name][MODE]):
                needed.add((*path, name))
            else:
                (change.removed if entries[name] == WHITEOUT else change.written).append(name)
    _add_other_names(changes, now)
    for path, change in reversed(changes.items()):
        if path in needed or change.written or change.removed or change.only:
            needed.update((path, path[:-1]))
    return [change for path, change in changes.items() if path in needed]


def _add_other_names(changes: dict[Path, Change], now: Scan) -> None:
    """Have all the names of a file written together, or they would become separate files."""
    written = (now.directories[path][name] for path in changes for name in changes[path].written)
    linked = {entry[INODE] for entry in written if entry[LINKS] > 1}
    for path, entries in now.directories.items() if linked else ():
        names = [name for name, entry in entries.items() if entry[INODE] in linked]
        others = (name for name in names if not stat.S_ISDIR(entries[name][MODE]))
        changes[path].written = list(dict.fromkeys([*changes[path].written, *others]))
