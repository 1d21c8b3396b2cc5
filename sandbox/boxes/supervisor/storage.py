"""Reading and writing whole files. Paths resolve inside the box, so none can lead out of it."""

from __future__ import annotations

import errno
import os
import stat

from . import children, wire
from .channel import Channel


def resolve(path: str) -> str:
    """Expand `~`, and start a relative path at the workspace."""
    children.enter_workspace()
    return os.path.join(os.environ["WORKSPACE"], os.path.expanduser(path))


def open_regular(path: str, flags: int = os.O_RDONLY) -> int:
    """Open a file, refusing a pipe or device, which could stall the supervisor or never end."""
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        _require_regular(os.fstat(fd).st_mode, path)
    except OSError:
        os.close(fd)
        raise
    return fd


async def read(channel: Channel, path: str) -> None:
    """Tell a file's size, and stream it."""
    fd = open_regular(resolve(path))
    try:
        await channel.tell(os.fstat(fd).st_size)
        while data := os.read(fd, wire.CHUNK_BYTES):
            await channel.send(data)
    finally:
        os.close(fd)


async def write(channel: Channel, path: str) -> str:
    """Replace a file with what the gateway sends, and return its absolute path."""
    with Replacement(resolve(path)) as replacement:
        while data := await channel.receive():
            replacement.file.write(data)
    return replacement.path


class Replacement:
    """New content for a path: all of it once the block ends well, and otherwise none.

    The mode is kept, a symbolic link is written through, and missing directories are made.
    """

    def __init__(self, path: str) -> None:
        if path.endswith("/"):
            _require_regular(stat.S_IFDIR, path)
        self.path = os.path.realpath(path)
        try:
            mode: int | None = os.stat(self.path).st_mode
        except FileNotFoundError:
            mode = None
        if mode is not None:
            _require_regular(mode, self.path)
        directory = os.path.dirname(self.path)
        os.makedirs(directory, exist_ok=True)
        self._draft = os.path.join(directory, f".towline-{os.urandom(6).hex()}")
        try:
            self.file = open(self._draft, "xb")  # noqa: SIM115 (closed by __exit__)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None
        if mode is not None:
            os.fchmod(self.file.fileno(), stat.S_IMODE(mode))

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            self.file.close()
            if error_type is None:
                os.replace(self._draft, self.path)
        finally:
            if os.path.lexists(self._draft):
                os.unlink(self._draft)


def _require_regular(mode: int, path: str) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
