"""How many workers may run, and how large, so that together they keep to a share of memory."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sandbox.boxes.linux.cgroup_mounts import own_cgroups

_MIB = 2**20
_SHARE_OF_MEMORY = 0.25
_MIN_SMALL, _USUAL_SMALL, _MAX_SMALL = 48 * _MIB, 128 * _MIB, 512 * _MIB
_MAX_LARGE = 4096 * _MIB


@dataclass(frozen=True)
class Budget:
    """The number and size of workers. Most jobs fit a small one; the rest wait for a large one."""

    small_workers: int
    small_bytes: int
    large_workers: int
    large_bytes: int

    @classmethod
    def of(cls, memory: int, cores: int) -> Self:
        share = int(memory * _SHARE_OF_MEMORY)
        for_small = share // 4
        # A session has one job at a time, so with two workers it can't keep others waiting.
        small_workers = max(2, min(2 * cores, for_small // _USUAL_SMALL))
        small = max(_MIN_SMALL, min(for_small // small_workers, _MAX_SMALL))
        rest = max(small, share - small_workers * small)
        large = min(rest, _MAX_LARGE)
        return cls(small_workers, small, min(rest // large, cores), large)

    @classmethod
    def of_this_host(cls) -> Self:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if sys.platform != "linux":
            return cls.of(memory, os.cpu_count() or 1)
        return cls.of(min([memory, *_cgroup_memory_limits()]), len(os.sched_getaffinity(0)))


def _cgroup_memory_limits() -> list[int]:
    """The memory limits of this process's cgroup and of the ones above it."""
    try:
        texts = [Path("/proc/self", name).read_text() for name in ("cgroup", "mountinfo")]
    except OSError:
        return []
    limits = []
    for cgroup in own_cgroups(*texts):
        name = "memory.max" if cgroup.version == 2 else "memory.limit_in_bytes"
        for directory in cgroup.directory, *cgroup.directory.parents:
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((directory / name).read_text()))
    return limits
