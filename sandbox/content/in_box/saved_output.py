"""Keeping output that a result had no room for, in files of the box's temporary folder."""

from __future__ import annotations

import os

from sandbox.in_box import Channel
from sandbox.in_box.replacement import Replacement

MAX_FILES, MAX_BYTES = 16, 8 * 1024 * 1024
#: A file may take this share of the free space, so that it is never what fills the disk.
_SHARE_OF_FREE_SPACE = 0.1

#: The size of each file by its path, oldest first.
_saved: dict[str, int] = {}


async def save(channel: Channel, name: str, size: int) -> str | None:
    """Write what the gateway sends to a new file, and return its path if there was room."""
    while _saved and (len(_saved) >= MAX_FILES or sum(_saved.values()) + size > MAX_BYTES):
        oldest = next(iter(_saved))
        del _saved[oldest]
        if os.path.lexists(oldest):
            os.unlink(oldest)
    folder = os.environ.get("TMPDIR") or "/tmp"
    disk = os.statvfs(folder)
    if size > disk.f_bavail * disk.f_frsize * _SHARE_OF_FREE_SPACE:
        return None
    with Replacement(f"{folder}/{name}-{os.urandom(4).hex()}.txt") as file:
        while data := await channel.receive():
            file.write(data)
    _saved[file.path] = size
    return file.path
