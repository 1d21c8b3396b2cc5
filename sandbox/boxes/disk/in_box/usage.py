"""Reading how full a filesystem is, and what processes do with it. Every call blocks."""

from __future__ import annotations

import os
from contextlib import suppress

from sandbox.in_box import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable

#: What a file counts for at least. So a box holds 256 files for each MB.
FILE_BYTES = 4096


class Sample(Record):
    """How full a filesystem is, in bytes but for `files`."""

    size: int
    used: int
    files: int
    #: What may still be written, before it runs out of either blocks or files.
    free: int


def sample(path: str) -> Sample:
    """How full the filesystem that holds `path` is."""
    stats = os.statvfs(path)
    free = stats.f_bavail * stats.f_frsize
    if stats.f_files:  # some filesystems have no fixed number of files
        free = min(free, stats.f_favail * FILE_BYTES)
    return Sample(
        size=stats.f_blocks * stats.f_frsize,
        used=(stats.f_blocks - stats.f_bfree) * stats.f_frsize,
        files=stats.f_files - stats.f_ffree,
        free=free,
    )


def in_deleted_files(pids: Iterable[int], devices: Container[int]) -> int:
    """The bytes in files that are open or mapped but have no name, which a walk can't find."""
    sizes = {}
    for pid in pids:
        links: list[str] = []
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as mappings:
            links += (f"fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))
            for mapping in mappings:
                if mapping.endswith(b" (deleted)\n"):  # only root may follow these links
                    links.append(f"map_files/{mapping.split()[0].decode()}")
        for link in links:
            with suppress(OSError):
                file = os.stat(f"/proc/{pid}/{link}")
                if file.st_dev in devices and file.st_nlink == 0:
                    sizes[file.st_dev, file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())


def activity(pids: Iterable[int]) -> dict[int, bytes]:
    """For each process, counters that change whenever it or a child of it runs."""
    counters = {}
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
            faults_and_times = b" ".join(stat.read().rpartition(b") ")[2].split()[7:15])
            with open(f"/proc/{pid}/status", "rb") as status:
                counters[pid] = faults_and_times + status.read().partition(b"ctxt_switches")[2]
    return counters
