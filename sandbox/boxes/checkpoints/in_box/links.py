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

#: Each fork copies them, so there may be only so many. Package managers make thousands.
MAX_NAMES, MAX_BYTES = 64, 256 * 1024


def linked_files(scan: Scan) -> list[list[bytes]]:
    """The paths of each file that has several. Nothing if they are too many, or too large."""
    files: dict[int, list[bytes]] = {}
    names = size = 0
    for path, entries in scan.directories.items():
        for name, entry in entries.items():
            # Read-only ones, such as the objects of a local `git clone`, don't change.
            if entry[LINKS] > 1 and stat.S_ISREG(entry[MODE]) and entry[MODE] & 0o222:
                names, size = names + 1, size + (0 if entry[INODE] in files else entry[SIZE])
                if names > MAX_NAMES or size > MAX_BYTES:
                    return []
                files.setdefault(entry[INODE], []).append(os.fsencode("/".join((*path, name))))
    return list(files.values())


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
