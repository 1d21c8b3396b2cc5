"""Reads what a jail must know of its host. It runs in the gateway, or is sent to a host over SSH.

So it keeps to the standard library of Python 3.8, and returns only what JSON can hold.
"""

from __future__ import annotations

import glob
import os
import pwd
import re
import shutil


def survey(patterns: list[str], user: str) -> dict[str, object]:
    """Return the fields of `jail.HostFacts`."""
    paths = [path for pattern in patterns for path in glob.glob(pattern) if os.path.exists(path)]
    user_ids: tuple[int, int] | None
    try:
        user_ids = pwd.getpwnam(user)[2:4]
    except KeyError:
        numbers = re.fullmatch(r"([0-9]+):([0-9]+)", user)
        user_ids = (int(numbers[1]), int(numbers[2])) if numbers else None
    return {
        "paths": paths,
        "links": {path: os.readlink(path) for path in paths if os.path.islink(path)},
        "bwrap": shutil.which("bwrap"),
        "is_root": os.geteuid() == 0,
        "user_ids": user_ids,
        "kernel": [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]],
        "machine": os.uname().machine,
        "memory_mb": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1024**2,
        "temp_directory": os.environ.get("TMPDIR") or "/tmp",
    }
