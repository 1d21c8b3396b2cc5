"""Making what is stored survive a crash of the host."""

import os
from pathlib import Path


def sync(*paths: Path) -> None:
    """Wait until files, or the entries of directories, are on the disk. This blocks."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
