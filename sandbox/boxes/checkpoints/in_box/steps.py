"""Changes to a tree of files as a series of steps: reading them from one tree, and making them.

Archives store these steps, so they are part of the stored format.

    "directory", path, meta, mark, only   Go there, making it if need be. See `Change`.
    "remove", name
    "file", name, meta, size              All holes, until the "data" that follows.
    "data", offset, bytes
    "link", name, path, other             One more name of a file that came earlier.
    "symlink", name, meta, target
    "node", name, meta, device            A FIFO, a socket or a device.

A `meta` is a mode, a user, a group, an atime and an mtime in nanoseconds, and extended attributes.
"""

from __future__ import annotations

import errno
import os
import stat

from .changes import OPAQUE, Change
from .cursor import Cursor, extents, grant_access

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator
    from typing import Any

    from .cursor import Path

    Step = tuple[Any, ...]
    Meta = tuple[int, int, int, int, int, dict[str, str]]

#: What a file or directory takes on disk at least.
BLOCK_BYTES = 4096
_DATA_BYTES = 256 * 1024
# O_NONBLOCK, in case the file has just been replaced by a FIFO.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_REFUSALS = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP, errno.EROFS)


class TreeReader:
    """Turns the files of a tree into steps.

    Args:
        overlay: How the names of overlayfs's own attributes begin. They are left out.
    """

    def __init__(self, cursor: Cursor, overlay: str = "") -> None:
        self._cursor, self._overlay = cursor, overlay
        self._first_names: dict[tuple[int, int], tuple[Path, str]] = {}

    def read(self, changes: Iterable[Change]) -> Iterator[Step]:
        for change in changes:
            yield self.directory(change, change.path)
            for name in change.removed:
                yield "remove", name
            yield from self.files(change.written, change.path, change.path)

    def directory(self, change: Change, source: Path) -> Step:
        """The step that makes a change's directory like the one at `source`."""
        self._cursor.move(source[:-1])
        status = os.lstat(source[-1] if source else ".", dir_fd=self._cursor.fd)
        meta = self._meta(status, self._cursor.move(source))
        return "directory", change.path, meta, change.mark, change.only

    def files(self, names: Iterable[str], source: Path, target: Path) -> Iterator[Step]:
        """The steps that copy files of the directory `source`, which is to be at `target`."""
        directory = self._cursor.move(source)
        for name in names:
            try:
                status = os.lstat(name, dir_fd=directory)
            except FileNotFoundError:  # the supervisor's own work isn't paused
                continue
            if status.st_nlink > 1:
                first = self._first_names.setdefault((status.st_dev, status.st_ino), (target, name))
                if first != (target, name):
                    yield ("link", name, *first)
                    continue
            if stat.S_ISREG(status.st_mode):
                yield from self._file(directory, name, status)
            elif stat.S_ISLNK(status.st_mode):
                yield "symlink", name, self._meta(status), os.readlink(name, dir_fd=directory)
            elif not stat.S_ISDIR(status.st_mode):
                yield "node", name, self._meta(status), status.st_rdev

    def _file(self, directory: int, name: str, status: os.stat_result) -> Iterator[Step]:
        mode = None
        try:
            fd = os.open(name, _READ | os.O_NOATIME, dir_fd=directory)
        except PermissionError:
            mode = grant_access(directory, name, os.R_OK)
            fd = os.open(name, _READ, dir_fd=directory)
        try:
            size = status.st_size
            yield "file", name, self._meta(status, fd), size
            is_small_and_full = size <= status.st_blocks * 512 <= _DATA_BYTES
            for start, end in [(0, size)] if is_small_and_full else extents(fd, size):
                for offset in range(start, end, _DATA_BYTES):
                    yield "data", offset, os.pread(fd, min(_DATA_BYTES, end - offset), offset)
        finally:
            if mode is not None:
                os.fchmod(fd, mode)
            os.close(fd)

    def _meta(self, s: os.stat_result, fd: int | None = None) -> Meta:
        attributes = {}
        for name in _attribute_names(fd) if fd is not None else ():
            if not self._is_overlays(name):
                attributes[name] = os.getxattr(fd or 0, name).decode("latin-1")
        return s.st_mode, s.st_uid, s.st_gid, s.st_atime_ns, s.st_mtime_ns, attributes

    def _is_overlays(self, attribute: str) -> bool:
        # One with `overlay.` twice is a program's own, which overlayfs has escaped.
        prefix = self._overlay
        is_escaped = attribute.startswith(f"{prefix}overlay.")
        return bool(prefix) and attribute.startswith(prefix) and not is_escaped


def _attribute_names(fd: int) -> list[str]:
    try:
        # A security module's label belongs to the machine, not to the file.
        return [name for name in os.listxattr(fd) if name != "security.selinux"]
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return []


class TreeWriter(Cursor):
    """Makes the changes that steps describe, in a tree that may hold files already.

    What the kernel doesn't let this user set, such as another owner, is left as it comes.

    Args:
        mounts: What to leave alone, with all that is inside.
    """

    def __init__(self, root: str, mounts: Collection[Path] = ()) -> None:
        super().__init__(root, os.R_OK | os.W_OK | os.X_OK)
        #: The bytes of disk that it has taken so far.
        self.used = 0
        self._root, self._mounts = root, mounts
        self._is_in_mount = False
        #: These are set last, as writing would change a date, and a mode might prevent it.
        self._directory_metas: dict[Path, Meta] = {}
        self._open_file: tuple[int, Meta, int] | None = None
        self._file_end = 0

    def take(self, step: Step) -> None:
        kind = step[0]
        if kind == "data":
            if self._open_file:
                self._write(self._open_file[0], step[1], step[2])
            return
        self._finish_file()
        if kind == "directory":
            self._directory(tuple(map(_checked, step[1])), *step[2:])
        elif not self._is_in_mount and (*self.path, _checked(step[1])) not in self._mounts:
            self._MAKERS[kind](self, *step[1:])

    def close(self) -> None:
        try:
            self._finish_file()
        finally:
            super().close()

    def leave(self) -> int:
        meta, fd = self._directory_metas.pop(self.path, None), os.dup(self.fd)
        try:
            parent = super().leave()
            if meta:
                _set_meta(fd, meta)
            return parent
        finally:
            os.close(fd)

    def remove(self, name: str) -> None:
        """Delete a file, or a directory with all that is in it but mounts."""
        start, pending = self.path, [(*self.path, name)]
        while pending:
            path = pending[-1]
            directory = self.move(path[:-1])
            try:
                if stat.S_ISDIR(os.lstat(path[-1], dir_fd=directory).st_mode):
                    names = os.listdir(self.move(path))
                    inside = [(*path, n) for n in names if not self._holds_mount((*path, n))]
                    if inside:
                        pending += inside
                        continue
                    if not names:
                        os.rmdir(path[-1], dir_fd=self.move(path[:-1]))
                else:
                    os.unlink(path[-1], dir_fd=directory)
            except FileNotFoundError:
                pass
            pending.pop()
        self.move(start)

    def enter_change(self, mark: str | None, only: list[str] | None) -> None:
        for name in set(os.listdir(self.fd)).difference(only) if only is not None else ():
            self._remove(name)

    def _holds_mount(self, path: Path) -> bool:
        return any(mount[: len(path)] == path for mount in self._mounts)

    def _remove(self, name: str) -> None:
        if not self._holds_mount((*self.path, name)):
            self.remove(name)

    def _directory(self, path: Path, meta: Meta, mark: str | None, only: list[str] | None) -> None:
        self._is_in_mount = any(path[: len(mount)] == mount for mount in self._mounts)
        if self._is_in_mount:
            return
        if path:
            name, parent = path[-1], self.move(path[:-1])
            try:
                os.mkdir(name, 0o700, dir_fd=parent)
            except FileExistsError:
                if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
                    os.unlink(name, dir_fd=parent)
                    os.mkdir(name, 0o700, dir_fd=parent)
            self._directory_metas[path] = meta
        self.used += BLOCK_BYTES
        self.move(path)
        self.enter_change(mark, only)

    def _create(self, name: str, create: Callable[[], Any]) -> Any:
        self.used += BLOCK_BYTES
        try:
            return create()
        except FileExistsError:
            self.remove(name)
            return create()

    def _file(self, name: str, meta: Meta, size: int) -> None:
        try:
            fd = self._create(name, lambda: os.open(name, _CREATE, 0o600, dir_fd=self.fd))
        except PermissionError:  # a file that we may write, in a directory that we may not
            fd = os.open(name, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW, dir_fd=self.fd)
        self._open_file, self._file_end = (fd, meta, size), 0

    def _write(self, fd: int, offset: int, data: bytes) -> None:
        self.used += len(data) if offset else max(len(data) - BLOCK_BYTES, 0)
        self._file_end = offset + len(data)
        while data:
            written = os.pwrite(fd, data, offset)
            offset, data = offset + written, data[written:]

    def _finish_file(self) -> None:
        if self._open_file:
            (fd, meta, size), self._open_file = self._open_file, None
            try:
                if self._file_end != size:
                    os.ftruncate(fd, size)
                _set_meta(fd, meta)
            finally:
                os.close(fd)

    def _link(self, name: str, path: Path, other: str) -> None:
        with Cursor(self._root) as cursor:
            source = cursor.move(tuple(map(_checked, path)))
            self._create(
                name,
                lambda: os.link(
                    _checked(other),
                    name,
                    src_dir_fd=source,
                    dst_dir_fd=self.fd,
                    follow_symlinks=False,
                ),
            )

    def _symlink(self, name: str, meta: Meta, target: str) -> None:
        self._create(name, lambda: os.symlink(target, name, dir_fd=self.fd))
        self._set_meta_at(name, meta)

    def _node(self, name: str, meta: Meta, device: int) -> None:
        self._create(name, lambda: os.mknod(name, meta[0], device, dir_fd=self.fd))
        self._set_meta_at(name, meta)
        os.chmod(name, stat.S_IMODE(meta[0]), dir_fd=self.fd)

    def _set_meta_at(self, name: str, meta: Meta) -> None:
        _if_allowed(os.chown, name, *meta[1:3], dir_fd=self.fd, follow_symlinks=False)
        os.utime(name, ns=(meta[3], meta[4]), dir_fd=self.fd, follow_symlinks=False)

    _MAKERS: dict[str, Callable[..., None]] = {  # noqa: RUF012
        "remove": lambda self, name: self._remove(name),
        "file": _file,
        "link": _link,
        "symlink": _symlink,
        "node": _node,
    }


class LayerWriter(TreeWriter):
    """Makes changes in a new layer for overlayfs, where they hide what the layers below hold."""

    def __init__(self, root: str, overlay: str) -> None:
        super().__init__(root)
        self._overlay = overlay

    def enter_change(self, mark: str | None, only: list[str] | None) -> None:
        if mark == OPAQUE:
            os.setxattr(self.fd, f"{self._overlay}opaque", b"y")
        elif mark:
            os.setxattr(self.fd, f"{self._overlay}redirect", os.fsencode(mark))

    def _remove(self, name: str) -> None:
        self._create(name, lambda: os.mknod(name, stat.S_IFCHR, 0, dir_fd=self.fd))
        # Without this, overlayfs lists the whiteouts of a directory that only one layer has.
        os.setxattr(self.fd, f"{self._overlay}origin", b"")


def _checked(name: str) -> str:
    """An archive was written in a box, so its names might lead anywhere."""
    if name in ("", ".", "..") or "/" in name:
        raise ValueError(f"The checkpoint is damaged: it has a file named {name!r}.")
    return name


def _set_meta(fd: int, meta: Meta) -> None:
    mode, user, group, atime, mtime, attributes = meta
    # In this order, as a new owner clears set-id bits and capabilities.
    _if_allowed(os.fchown, fd, user, group)
    for name, value in attributes.items():
        _if_allowed(os.setxattr, fd, name, value.encode("latin-1"))
    _if_allowed(os.fchmod, fd, stat.S_IMODE(mode))
    _if_allowed(os.utime, fd, ns=(atime, mtime))


def _if_allowed(function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        function(*args, **kwargs)
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
