"""Handing bytes to a child, and taking them from one, in files that have no name."""

from __future__ import annotations

import os

_MFD_CLOEXEC = 1


def create() -> int:
    """Open a file that has no name, and can be written when the disk is full."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("towline")
    import ctypes  # conda's Pythons were built without it

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"towline", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def write(fd: int, content: bytes) -> None:
    """Write from the start of a memory file. The RLIMIT_FSIZE of a full disk doesn't stop this."""
    if os.pwrite(fd, content, 0) == len(content):
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    try:
        written = 0
        while written < len(content):
            written += os.pwrite(fd, content[written:], written)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def holding(content: bytes) -> int:
    """Open a new memory file with this content."""
    fd = create()
    try:
        write(fd, content)
    except OSError:
        os.close(fd)
        raise
    return fd


def content(fd: int) -> bytes:
    return os.pread(fd, os.fstat(fd).st_size, 0)
