"""What `file:upload` does in the box: files that come in pieces, directories and links."""

from __future__ import annotations

import os

from sandbox.in_box import Channel, TimedOut, ToolError, loop
from sandbox.in_box.files import resolve
from sandbox.in_box.replacement import Replacement, hidden_name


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
                raise TimedOut(
                    f"No piece came for {timeout:g} s, so the upload was dropped. Start again."
                )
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
    """Append what is new in a piece. The rest must agree, lest two uploads be mixed."""
    repeated = min(replacement.size - offset, len(data))
    if repeated and os.pread(replacement.fd, repeated, offset) != data[:repeated]:
        raise ToolError(
            f"An unfinished upload to {replacement.path} had other bytes at this `offset`, so "
            "both were dropped. Start again at 0, and give uploads that overlap an `id` each."
        )
    replacement.write(data[repeated:])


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
    draft = hidden_name(os.path.dirname(path))
    try:
        os.symlink(target, draft)
        os.replace(draft, path)
    except OSError as error:
        if os.path.lexists(draft):
            os.unlink(draft)
        raise OSError(error.errno, error.strerror, path) from None
    return path
