"""The box's side of its limits: the signs that it has met one, and refusing writes when full.

The gateway uses `count_hits` too, on its own host.
"""

from __future__ import annotations

import os

from sandbox.in_box import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from sandbox.in_box import Channel

#: Files of a cgroup, v2's and v1's: the limit that each tells of, and its line that counts.
_COUNTERS = {
    "memory.events": ("memory", b"oom_kill"),
    "memory.oom_control": ("memory", b"oom_kill"),
    "pids.events": ("processes", b"max"),
}
_OWN_CGROUPS = ("/sys/fs/cgroup", "/sys/fs/cgroup/memory", "/sys/fs/cgroup/pids")
_ENOSPC = 28

_disk_is_full = False


class Reading(Record):
    hits: dict[str, int]
    disk_is_full: bool


async def restrict_writes(channel: Channel, full: bool, largest_file: int) -> None:
    """Note whether the disk is full, and give every process of the box a soft RLIMIT_FSIZE."""
    import resource

    global _disk_is_full
    _disk_is_full = full
    done: set[int] = set()
    for _ in range(3):  # a process may fork just before its turn
        for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - done:
            done.add(pid)
            try:
                hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)[1]
                fits = hard == resource.RLIM_INFINITY or 0 <= largest_file <= hard
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (largest_file if fits else hard, hard))
            except OSError:
                continue


def require_disk_room(path: str) -> None:
    """Fail as a full disk would, if the gateway's checks have found the box's disk full."""
    if _disk_is_full:
        raise OSError(_ENOSPC, os.strerror(_ENOSPC), path)


async def read(channel: Channel, cgroup: bool) -> Reading:
    """Look at the disk and, if the box can see its own `cgroup`, at that."""
    disk = os.statvfs(os.environ["WORKSPACE"] if os.path.isdir(os.environ["WORKSPACE"]) else "/")
    return Reading(
        hits=count_hits(_OWN_CGROUPS) if cgroup else {},
        disk_is_full=disk.f_blocks > disk.f_bavail == 0 or disk.f_files > disk.f_favail == 0,
    )


def count_hits(cgroups: Iterable[str]) -> dict[str, int]:
    """How often each limit has killed or refused. One that nothing counts is left out."""
    hits: dict[str, int] = {}
    for cgroup in cgroups:
        for name, (limit, key) in _COUNTERS.items():
            try:
                with open(f"{cgroup}/{name}", "rb", buffering=0) as file:
                    words = file.read(4096).split()
                hits[limit] = hits.get(limit, 0) + int(words[words.index(key) + 1])
            except (OSError, ValueError):
                continue
    return hits
