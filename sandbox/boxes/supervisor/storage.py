"""Reading and writing files' bytes. Paths resolve inside the box, so none can lead out of it."""

from __future__ import annotations

import errno
import os
import stat

from . import children, wire
from .channel import Channel

# Once glibc has freed a block this large, it keeps a transfer's buffers for the next piece, rather
# than hand them back to the kernel and fault them in again. The block itself is never touched.
bytes(2 * wire.WINDOW)


def resolve(path: str) -> str:
    """Expand `~`, and start a relative path at the workspace."""
    children.enter_workspace()
    path = os.path.join(os.environ["WORKSPACE"], os.path.expanduser(path))
    # Only `.` can go unasked: what `..` means depends on the links before it.
    return "/".join(part for part in path.split("/") if part != ".") or "/"


def open_regular(path: str, flags: int = os.O_RDONLY) -> int:
    """Open a file, refusing a pipe or device, which could stall the supervisor or never end."""
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        _require_regular(os.fstat(fd).st_mode, path)
    except OSError:
        os.close(fd)
        raise
    return fd


async def read(channel: Channel, path: str) -> str:
    """Tell a file's size, stream it, and return its absolute path."""
    path = resolve(path)
    fd = open_regular(path)
    try:
        await channel.tell(os.fstat(fd).st_size)
        while data := os.read(fd, wire.CHUNK_BYTES):
            await channel.send(data)
    finally:
        os.close(fd)
    return path


async def write(channel: Channel, path: str) -> str:
    """Replace a file with what the gateway sends, and return its absolute path."""
    with Replacement(resolve(path)) as replacement:
        while data := await channel.receive():
            replacement.file.write(data)
    return replacement.path


async def write_at(channel: Channel, path: str, offset: int) -> str:
    """Put what the gateway sends into a file that exists, and return its absolute path."""
    path = resolve(path)
    fd = open_regular(path, os.O_WRONLY)
    size = os.fstat(fd).st_size
    try:
        if offset > size:
            raise ValueError(f"{path} has {size} bytes, so the next `offset` is {size}.")
        while data := await channel.receive():
            while data:
                written = os.pwrite(fd, data, offset)
                offset, data = offset + written, data[written:]
    except BaseException:
        if os.fstat(fd).st_size > size:
            os.ftruncate(fd, size)  # so that the piece can be sent again
        raise
    finally:
        os.close(fd)
    return os.path.realpath(path)


class Replacement:
    """New content for a path: all of it once the block ends well, and otherwise none.

    Mode and owner are kept, a symbolic link is written through, and missing directories are made.
    """

    def __init__(self, path: str) -> None:
        if path.endswith("/"):
            _require_regular(stat.S_IFDIR, path)
        self.path = os.path.realpath(path)
        try:
            old: os.stat_result | None = os.stat(self.path)
        except FileNotFoundError:
            old = None
        self._old = old
        if old:
            _require_regular(old.st_mode, self.path)
            if not os.access(self.path, os.W_OK):  # which renaming over it would not ask
                raise OSError(errno.EACCES, "The file is read-only", self.path)
        directory = os.path.dirname(self.path)
        os.makedirs(directory, exist_ok=True)
        self._draft = os.path.join(directory, f".towline-{os.urandom(6).hex()}")
        try:
            self.file = open(self._draft, "xb")  # noqa: SIM115 (closed by __exit__)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None
        if old:
            try:  # noqa: SIM105 (contextlib is a heavy import)
                os.fchown(self.file.fileno(), old.st_uid, old.st_gid)
            except OSError:
                pass  # only root may give a file away
            os.fchmod(self.file.fileno(), stat.S_IMODE(old.st_mode))

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            self.file.close()
            if error_type is None:
                self._outdate_bytecode()
                os.replace(self._draft, self.path)
        finally:
            if os.path.lexists(self._draft):
                os.unlink(self._draft)

    def _outdate_bytecode(self) -> None:
        """Python and pytest run their cached copy of a source with the same size and second."""
        if self._old and self.path.endswith(".py"):
            new, second = os.stat(self._draft), int(self._old.st_mtime)
            if new.st_size == self._old.st_size and int(new.st_mtime) <= second:
                os.utime(self._draft, (new.st_atime, second + 1))


def _require_regular(mode: int, path: str) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
