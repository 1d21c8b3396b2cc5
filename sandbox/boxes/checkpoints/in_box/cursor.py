"""Moving about in a tree of files that somebody else may have made, or may be changing."""

from __future__ import annotations

import errno
import os
import stat

from sandbox.in_box import ToolError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Self

    #: The names that lead from a tree's root to a directory. No such path is too long to use.
    Path = tuple[str, ...]

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Cursor:
    """One open directory of a tree. Moving it never follows a link, nor leaves the tree.

    Args:
        access: What is to be done in the directories, as for `os.access`. Where only its mode
            keeps a directory's owner from that, the mode is changed while the cursor is inside.
    """

    def __init__(self, root: str, access: int = os.R_OK | os.X_OK) -> None:
        self.path: Path = ()
        self.fd = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        self._access = access
        #: For each name in `path`: its parent's status, and the mode to leave it with, if any.
        self._levels: list[tuple[os.stat_result, int | None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self.move(())
        finally:
            os.close(self.fd)

    def move(self, path: Path) -> int:
        """Go to a directory, and return its descriptor, which is open until the next move."""
        while self.path != path[: len(self.path)]:
            self.leave()
        for name in path[len(self.path) :]:
            self._enter(name)
        return self.fd

    def leave(self) -> int:
        """Go up one level. `..` is checked, so that any depth takes only one descriptor."""
        expected, mode = self._levels[-1]
        parent = os.open("..", _DIRECTORY, dir_fd=self.fd)
        if not os.path.samestat(os.fstat(parent), expected):
            os.close(parent)
            raise ToolError("A directory was moved while it was being copied. Try again.")
        if mode is not None:
            os.fchmod(self.fd, mode)
        os.close(self.fd)
        self._levels.pop()
        self.fd, self.path = parent, self.path[:-1]
        return parent

    def _enter(self, name: str) -> None:
        mode = grant_access(self.fd, name, self._access)
        child = os.open(name, _DIRECTORY, dir_fd=self.fd)
        self._levels.append((os.fstat(self.fd), mode))
        os.close(self.fd)
        self.fd, self.path = child, (*self.path, name)


def grant_access(directory: int, name: str, access: int) -> int | None:
    """Give ourselves access that we lack to a file of ours. Return its old mode if that changed."""
    if os.access(name, access, dir_fd=directory):
        return None
    # Through a descriptor, as the name may become a link between the look and the change.
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid() or stat.S_ISLNK(status.st_mode):
            return None
        os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(status.st_mode) | access << 6)
        return stat.S_IMODE(status.st_mode)
    finally:
        os.close(fd)


def extents(fd: int, size: int) -> list[tuple[int, int]]:
    """Where each stretch of a file that is not a hole starts and ends."""
    found, end = [], 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno != errno.ENXIO:  # or else the rest is a hole
                raise
            break
        found.append((start, end))
    return found
