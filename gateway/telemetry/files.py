"""Appending lines to a file, for the audit log and for recordings."""

import os
from contextlib import suppress


def append_whole(descriptor: int, data: bytes) -> None:
    """Write all of `data`, or raise OSError and leave no part of it."""
    written = 0
    try:
        while written < len(data):
            written += os.write(descriptor, data[written:])
    except OSError:
        if written:
            with suppress(OSError):  # a pipe can't take anything back
                end = os.lseek(descriptor, 0, os.SEEK_CUR)
                os.ftruncate(descriptor, end - written)
        raise
