"""Reading and writing files' bytes. Paths resolve inside the box, so none can lead out of it."""

from __future__ import annotations

import os

from sandbox.boxes.supervisor import gauges
from schemas.errors import ToolError

from . import children, loop, wire
from .channel import Channel
from .proctable import mapped_names, process_table, with_descendants
from .replacement import Replacement, require_regular
from .users import AsRoot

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
        require_regular(os.fstat(fd).st_mode, path)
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
        raise changed(path)


def changed(path: str) -> ToolError:
    """The error for a file that was written to while it was read."""
    return ToolError(
        f"{path} changed while it was being read. Try again once nothing writes to it, "
        "or work on a copy."
    )


async def read(channel: Channel, path: str, may_grow: bool = False) -> tuple[str, int, str | None]:
    """Tell a file's size, stream it, and return its absolute path and mode. Fails if it changes.

    With `may_grow`, a file that gets longer is streamed up to its first size, and that part is then
    read again for its SHA-256, which is returned too. If what the caller received has that digest,
    the file was only appended to. The same goes for one that a program may write through memory.
    """
    path = resolve(path)
    fd = open_regular(path)
    try:
        before, sent, grew = os.fstat(fd), 0, False
        size = before.st_size
        is_mapped = may_grow and size > wire.CHUNK_BYTES and _is_mapped(path)
        await channel.tell(size)
        while not size or sent < size:  # the files of /proc claim to be empty
            data = os.read(fd, wire.CHUNK_BYTES)
            now = os.fstat(fd)
            if may_grow and now.st_size > size:
                grew, data = True, data[: size - sent]
            else:
                require_unchanged(before, now, path)
            if not data:
                break
            await channel.send(data)
            sent += len(data)
        return path, before.st_mode & 0o777, await _sha256(fd, size) if grew or is_mapped else None
    finally:
        os.close(fd)


def _is_mapped(path: str) -> bool:
    programs = with_descendants([os.getpid()], process_table())[1:]
    with AsRoot():
        names = mapped_names(programs)
    return bool(names) and os.path.basename(os.path.realpath(path)) in names


async def _sha256(fd: int, size: int) -> str:
    import hashlib

    digest = hashlib.sha256()
    for offset in range(0, size, wire.CHUNK_BYTES):
        digest.update(os.pread(fd, min(wire.CHUNK_BYTES, size - offset), offset))
        await loop.wait(timeout=0)  # let other calls run
    return digest.hexdigest()


async def write(channel: Channel, path: str, mode: int | None = None) -> str:
    """Replace a file with what the gateway sends, and return its absolute path."""
    with Replacement(resolve(path), mode) as replacement:
        while data := await channel.receive():
            replacement.write(data)
    return replacement.path


async def write_at(channel: Channel, path: str, offset: int) -> str:
    """Put what the gateway sends into a file that exists, and return its absolute path."""
    path = resolve(path)
    fd = open_regular(path, os.O_WRONLY)
    size = os.fstat(fd).st_size
    try:
        if offset > size:
            raise ToolError(f"{path} has {size} bytes, so the next `offset` is {size}.")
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
