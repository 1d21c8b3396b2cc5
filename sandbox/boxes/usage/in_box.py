"""Reading what processes use from /proc, in a box or on the gateway's host."""

from __future__ import annotations

import os

from sandbox.in_box import Channel, Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class Reading(Record):
    memory_bytes: int
    cpu_seconds: float
    disk_bytes: int | None


def read_processes(pids: Iterable[int]) -> Reading:
    """Their private memory, and their CPU time with that of the children they have collected."""
    pages = ticks = 0
    for pid in pids:
        try:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
                ticks += sum(map(int, stat.read().rpartition(b") ")[2].split()[11:15]))
            with open(f"/proc/{pid}/statm", "rb", buffering=0) as statm:
                resident, shared = map(int, statm.read().split()[1:3])
            pages += resident - shared
        except (OSError, ValueError):  # it has just ended
            continue
    return Reading(pages * os.sysconf("SC_PAGE_SIZE"), ticks / os.sysconf("SC_CLK_TCK"), None)


async def read_box(channel: Channel, disk_mb: int | None) -> Reading:
    """What all of a confined box uses. Its disk is known if it is a filesystem of its own."""
    reading = read_processes(int(name) for name in os.listdir("/proc") if name.isdigit())
    disk = os.statvfs(os.environ["WORKSPACE"])
    if disk_mb and disk.f_blocks * disk.f_frsize <= disk_mb * 2**20:
        reading.disk_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    return reading
