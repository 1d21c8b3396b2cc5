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


def holding(content: bytes) -> int:
    fd = create()
    try:
        os.pwrite(fd, content, 0)
    except OSError:
        os.close(fd)
        raise
    return fd


def content(fd: int) -> bytes:
    return os.pread(fd, os.fstat(fd).st_size, 0)
