"""The local end of a transfer: a source that must not change, and a target replaced in one step.

Everything here blocks, so call it in a thread.
"""

import errno
import io
import os
import shutil
import stat
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_OWN_DESCRIPTORS = "/proc/self/fd"
#: The flag that opens a file with no name, where such a file can be given one later.
_UNNAMED = getattr(os, "O_TMPFILE", 0) if os.path.isdir(_OWN_DESCRIPTORS) else 0
#: Files of /proc and /sys claim to have no bytes, or one page.
_LARGEST_FALSE_SIZE = 64 * 1024


class UploadSource:
    """A file to upload. A read raises OSError if the file has changed since it was opened."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO = path.open("rb")
        self._status: os.stat_result | None = None
        try:
            self.size = self._measure()
        except BaseException:
            self._file.close()
            raise

    def read(self, count: int) -> bytes:
        data = self._file.read(count)
        if self._status:
            self._require_unchanged(self._status)
        return data

    def close(self) -> None:
        self._file.close()

    def _measure(self) -> int:
        """Return the size. Where only reading tells it, as with a pipe, read from a copy."""
        status = os.fstat(self._file.fileno())
        self.mode = status.st_mode & 0o777
        is_regular = stat.S_ISREG(status.st_mode)
        if is_regular and status.st_size > _LARGEST_FALSE_SIZE:
            self._status = status
            return status.st_size
        copy = io.BytesIO() if is_regular else tempfile.TemporaryFile()  # noqa: SIM115
        with self._file as original:
            try:
                shutil.copyfileobj(original, copy)
                if is_regular:
                    self._require_unchanged(status)
            finally:
                self._file = copy
        size = copy.tell()
        copy.seek(0)
        return size

    def _require_unchanged(self, before: os.stat_result) -> None:
        """Raise if the file was modified. One that was deleted or replaced is still whole."""
        now = os.fstat(self._file.fileno())
        if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns) or (
            before.st_ctime_ns != now.st_ctime_ns and before.st_nlink == now.st_nlink
        ):
            raise OSError(f"{self._path} changed while it was being read, so it wasn't uploaded.")


class AtomicWriter:
    """New content for a file, which `commit` puts in its place. Closing it sooner leaves no trace.

    Mode and owner are kept, and a symbolic link is written through. With `copy_mode`, the file gets
    its source's mode less the umask, and a read-only one may be replaced. On Linux the content has
    no name until the end, so nothing is left even if the process is killed.
    """

    def __init__(self, target: Path, *, copy_mode: bool) -> None:
        if target.exists() and not target.is_file():  # renaming onto a device would destroy it
            raise OSError(f"{target} is not a regular file. Name the file to download to.")
        self._target = target.resolve()
        if not self._target.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {self._target.parent} to download to.")
        exists = self._target.exists()
        if exists and not copy_mode and not os.access(target, os.W_OK):
            raise PermissionError(f"{target} is read-only.")
        self._allowed_mode = allowed_mode(self._target.parent) if copy_mode else None
        self._name: Path | None = None
        self._lock = threading.Lock()  # a cancelled caller closes it while its thread still commits
        self._file = self._open(0o600 if exists or copy_mode else 0o666)

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def commit(self, source_mode: int) -> None:
        with self._lock:
            if not self._name:
                self._file.flush()
                self._name, fd = temporary_path(self._target.parent), self._file.fileno()
                # Only with a `dir_fd`, which an absolute path ignores, does Python follow the link.
                os.link(f"{_OWN_DESCRIPTORS}/{fd}", self._name, src_dir_fd=fd)
            self._file.close()
            with suppress(FileNotFoundError):
                old = self._target.stat()
                with suppress(OSError, AttributeError):  # only root may, and Windows can't
                    os.chown(self._name, old.st_uid, old.st_gid)
                self._name.chmod(stat.S_IMODE(old.st_mode))
            if self._allowed_mode is not None:
                self._name.chmod(source_mode & self._allowed_mode)
            self._name.replace(self._target)
            self._name = None

    def close(self) -> None:
        with self._lock:
            with suppress(OSError):  # what can't be flushed is not wanted any more
                self._file.close()
            if self._name:
                self._name.unlink(missing_ok=True)

    def _open(self, mode: int) -> BinaryIO:
        if _UNNAMED:
            try:
                return open(os.open(self._target.parent, _UNNAMED | os.O_WRONLY, mode), "wb")
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                    raise
        self._name = temporary_path(self._target.parent)
        return open(self._name, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def temporary_path(folder: Path) -> Path:
    return folder / f".towline-{os.urandom(6).hex()}"


def allowed_mode(folder: Path) -> int:
    """The permissions that the umask allows. `os.umask` would change it for every thread."""
    (probe := temporary_path(folder)).mkdir()
    try:
        return probe.stat().st_mode & 0o777
    finally:
        probe.rmdir()
