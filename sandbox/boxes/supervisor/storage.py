"""Reading and writing files' bytes. Paths resolve inside the box, so none can lead out of it."""

from __future__ import annotations

import errno
import os
import stat

from . import children, gauges, loop, wire
from .channel import Channel

# Once glibc has freed a block this large, it keeps a transfer's buffers for the next piece, rather
# than hand them back to the kernel and fault them in again. The block itself is never touched.
bytes(2 * wire.WINDOW)

_OWN_DESCRIPTORS = "/proc/self/fd"
#: The flag that opens a file with no name, where such a file can be given one later.
_UNNAMED = getattr(os, "O_TMPFILE", 0) if os.path.isdir(_OWN_DESCRIPTORS) else 0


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


def require_unchanged(before: os.stat_result, now: os.stat_result, path: str) -> None:
    """Raise unless a file's content is as it was. One that was only deleted or replaced is."""
    if (before.st_ino, before.st_size, before.st_mtime_ns) != (
        now.st_ino,
        now.st_size,
        now.st_mtime_ns,
    ) or (before.st_ctime_ns != now.st_ctime_ns and before.st_nlink == now.st_nlink):
        raise ValueError(
            f"{path} changed while it was being read. Try again once nothing writes to it, "
            "or work on a copy."
        )


async def read(channel: Channel, path: str) -> tuple[str, int]:
    """Tell a file's size, stream it, and return its absolute path and mode. Fails if it changes."""
    path = resolve(path)
    fd = open_regular(path)
    try:
        before, sent = os.fstat(fd), 0
        await channel.tell(before.st_size)
        while not before.st_size or sent < before.st_size:  # the files of /proc claim to be empty
            data = os.read(fd, wire.CHUNK_BYTES)
            require_unchanged(before, os.fstat(fd), path)
            if not data:
                break
            await channel.send(data)
            sent += len(data)
    finally:
        os.close(fd)
    return path, before.st_mode & 0o777


async def write(channel: Channel, path: str, mode: int | None = None) -> str:
    """Replace a file with what the gateway sends, and return its absolute path."""
    with Replacement(resolve(path), mode) as replacement:
        while data := await channel.receive():
            replacement.write(data)
    return replacement.path


async def write_pieces(
    channel: Channel, path: str, size: int, mode: int | None, timeout: float
) -> str:
    """Replace a file once `size` bytes have come, and return its absolute path.

    Each piece is a message of its offset and length, and then its bytes. The gateway sees to it
    that there is no gap. Each piece but the last is answered with a message of the path.
    """
    pieces: list[tuple[int, int]] = []
    channel.on_message = pieces.append
    with Replacement(resolve(path), mode) as replacement:
        while replacement.size < size:
            await loop.wait(lambda: pieces, timeout=timeout)
            if not pieces:
                raise OSError(errno.ETIMEDOUT, f"No piece came for {timeout:g} s")
            offset, length = pieces.pop()
            end = offset + length
            while offset < end:
                data = await channel.receive()
                _add_piece(replacement, offset, data)
                offset += len(data)
            if replacement.size < size:
                await channel.tell(replacement.path)
    return replacement.path


def _add_piece(replacement: Replacement, offset: int, data: bytes) -> None:
    """Bytes that come twice must agree, so that no file is ever a mix of two uploads."""
    repeated = min(replacement.size - offset, len(data))
    if repeated and os.pread(replacement.fd, repeated, offset) != data[:repeated]:
        raise ValueError(
            f"An unfinished upload to {replacement.path} had other bytes at this `offset`, so "
            "both were dropped. Start again at 0, and give uploads that overlap an `id` each."
        )
    replacement.write(data[repeated:])


async def write_at(channel: Channel, path: str, offset: int) -> str:
    """Put what the gateway sends into a file that exists, and return its absolute path."""
    path = resolve(path)
    fd = open_regular(path, os.O_WRONLY)
    size = os.fstat(fd).st_size
    try:
        if offset > size:
            raise ValueError(f"{path} has {size} bytes, so the next `offset` is {size}.")
        while data := await channel.receive():
            gauges.require_disk_room(path)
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


async def make_directory(channel: Channel, path: str, mode: int | None) -> str:
    """Make a directory unless it is there, and return its absolute path."""
    path = os.path.realpath(resolve(path))
    os.makedirs(path, exist_ok=True)
    if mode is not None:
        os.chmod(path, mode)
    return path


async def make_link(channel: Channel, path: str, target: bytes) -> str:
    """Put a symbolic link in place of any file or link, and return its absolute path."""
    path = resolve(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = _hidden_name(os.path.dirname(path))
    try:
        os.symlink(target, draft)
        os.replace(draft, path)
    except OSError as error:
        if os.path.lexists(draft):
            os.unlink(draft)
        raise OSError(error.errno, error.strerror, path) from None
    return path


class Replacement:
    """New content for a path: all of it once the block ends well, and otherwise none.

    Mode and owner are kept, a symbolic link is written through, and missing directories are made.
    A `mode` is given to the file instead, and lets a read-only one be replaced.

    Until then the content is a draft with no name, which no program sees and which the kernel frees
    even if we are killed. On a filesystem that has no such files, it has a hidden name.
    """

    def __init__(self, path: str, mode: int | None = None) -> None:
        if path.endswith("/"):
            _require_regular(stat.S_IFDIR, path)
        self.path = os.path.realpath(path)
        #: How many bytes have been written.
        self.size = 0
        self._mode = mode
        self._name: str | None = None
        old = self._check_target()
        directory = os.path.dirname(self.path)
        while not old and not os.path.exists(directory):  # the rest are made only at the end
            directory = os.path.dirname(directory)
        try:
            self.fd = self._open_draft(directory, 0o600 if old or mode is not None else 0o666)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._commit()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None
        finally:
            os.close(self.fd)
            if self._name and os.path.lexists(self._name):
                os.unlink(self._name)

    def write(self, data: bytes) -> None:
        gauges.require_disk_room(self.path)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self.fd, rest) :]
        self.size += len(data)

    def _check_target(self) -> os.stat_result | None:
        """Return the status of the file to replace, if there is one. Raises if it may not be."""
        try:
            old = os.stat(self.path)
        except FileNotFoundError:
            return None
        _require_regular(old.st_mode, self.path)
        if self._mode is None and not os.access(self.path, os.W_OK):  # renaming would not ask
            raise OSError(errno.EACCES, "The file is read-only", self.path)
        return old

    def _open_draft(self, directory: str, mode: int) -> int:
        if _UNNAMED:
            try:
                return os.open(directory, _UNNAMED | os.O_RDWR, mode)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                    raise
        self._name = _hidden_name(directory)
        return os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)

    def _commit(self) -> None:
        old = self._check_target()  # afresh, as an upload may take long
        directory = os.path.dirname(self.path)
        if not old:
            os.makedirs(directory, exist_ok=True)
        if self._name:
            os.close(os.dup(self.fd))  # NFS reports a failed write only when a file is closed
        else:
            self._name = _hidden_name(directory)
            # Only with a `dir_fd`, which an absolute path ignores, does Python follow the link.
            os.link(f"{_OWN_DESCRIPTORS}/{self.fd}", self._name, src_dir_fd=self.fd)
        if old:
            self._take_after(old)
        if self._mode is not None:
            os.fchmod(self.fd, self._mode)
        os.replace(self._name, self.path)
        self._name = None

    def _take_after(self, old: os.stat_result) -> None:
        try:  # noqa: SIM105 (contextlib is a heavy import)
            os.fchown(self.fd, old.st_uid, old.st_gid)
        except OSError:
            pass  # only root may give a file away
        os.fchmod(self.fd, stat.S_IMODE(old.st_mode))
        # Python and pytest run their cached copy of a source with the same size and second.
        if self.path.endswith(".py") and self.size == old.st_size:
            new, second = os.fstat(self.fd), int(old.st_mtime)
            if int(new.st_mtime) <= second:
                os.utime(self.fd, (new.st_atime, second + 1))


def _hidden_name(directory: str) -> str:
    return os.path.join(directory, f".towline-{os.urandom(6).hex()}")


def _require_regular(mode: int, path: str) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
