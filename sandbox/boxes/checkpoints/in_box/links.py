"""Keeping hard links whole in a box that starts on layers.

When a file of a lower layer changes, overlayfs copies it up under one name, and its other names
keep the old content. So a checkpoint lists such files, and a new box links them again at once.
"""

from __future__ import annotations

import os
import stat

from sandbox.in_box import Channel
from sandbox.in_box.users import AsRoot

from .changes import INODE, LINKS, MODE, SIZE, Scan
from .cursor import Cursor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .cursor import Path

#: Each fork copies them, so there may be only so many.
MAX_NAMES, MAX_BYTES = 1024, 32 * 1024 * 1024
TOO_MANY = (
    f"hard links, as there are over {MAX_NAMES} or they hold over {MAX_BYTES >> 20} MB: "
    "a file that a fork changes will keep its old content under its other names"
)
#: Package managers and build caches link thousands of files, only to save space. These are the
#: names of their directories, and of entries that mark such a directory.
_INSTALLED = frozenset({"site-packages", "dist-packages", "node_modules", ".cargo"})
_MARKS = ("CACHEDIR.TAG", "conda-meta")


def linked_files(scan: Scan) -> list[list[bytes]] | None:
    """The paths of each file that has several, packages aside. None if they pass the limits."""
    files: dict[int, list[Path]] = {}
    sizes: dict[int, int] = {}
    for path, entries in scan.directories.items():
        for name, entry in entries.items():
            # Read-only ones, such as the objects of a local `git clone`, don't change.
            if entry[LINKS] > 1 and stat.S_ISREG(entry[MODE]) and entry[MODE] & 0o222:
                files.setdefault(entry[INODE], []).append((*path, name))
                sizes[entry[INODE]] = entry[SIZE]
    packages = _package_directories(scan) if files else set()
    own = {}
    for inode, paths in files.items():
        if not any(path[:-1] in packages for path in paths):
            own[inode] = [os.fsencode("/".join(path)) for path in paths]
    if sum(map(len, own.values())) > MAX_NAMES or sum(sizes[inode] for inode in own) > MAX_BYTES:
        return None
    return list(own.values())


def _package_directories(scan: Scan) -> set[Path]:
    found: set[Path] = {("usr",)}
    for path, entries in scan.directories.items():
        if path[:-1] in found or _INSTALLED & {*path[-1:]} or any(m in entries for m in _MARKS):
            found.add(path)
    return found


async def link_again(channel: Channel, files: list[list[bytes]]) -> None:
    """In a new box: move files to its top layer, with all the names that they still have."""
    with AsRoot():
        for paths in files:
            names: dict[tuple[int, int], list[tuple[str, ...]]] = {}
            for path in (tuple(os.fsdecode(each).split("/")) for each in paths):
                try:
                    with Cursor("/") as cursor:
                        status = os.lstat(path[-1], dir_fd=cursor.move(path[:-1]))
                except OSError:  # a workspace has changed since
                    continue
                names.setdefault((status.st_dev, status.st_ino), []).append(path)
            for first, *others in names.values():
                try:
                    for other in others:
                        _link(first, other)
                except OSError:  # a workspace must open on a full disk too
                    continue


def _link(first: tuple[str, ...], other: tuple[str, ...]) -> None:
    with Cursor("/") as source, Cursor("/", os.R_OK | os.W_OK | os.X_OK) as target:
        origin, directory = source.move(first[:-1]), target.move(other[:-1])
        before, draft = os.fstat(directory), f".towline-{os.urandom(8).hex()}"
        os.link(first[-1], draft, src_dir_fd=origin, dst_dir_fd=directory, follow_symlinks=False)
        try:
            os.rename(draft, other[-1], src_dir_fd=directory, dst_dir_fd=directory)
        finally:
            # Between two names of one file, `rename` does nothing.
            if os.access(draft, os.F_OK, dir_fd=directory):
                os.unlink(draft, dir_fd=directory)
            os.utime(directory, ns=(before.st_atime_ns, before.st_mtime_ns))
