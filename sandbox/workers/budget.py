"""How many workers may run, and how large, so that together they keep to a share of memory."""

import os
import sys
from dataclasses import dataclass
from typing import Self

from sandbox.boxes.linux.cgroup_mounts import memory_ceiling, own_cgroups
from schemas.config import MIB

_SHARE_OF_MEMORY = 0.25
_MIN_SMALL, _USUAL_SMALL, _MAX_SMALL = 48 * MIB, 128 * MIB, 512 * MIB
_MAX_LARGE = 4096 * MIB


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
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        return cls.of(memory_ceiling(own_cgroups()), cores or 1)
