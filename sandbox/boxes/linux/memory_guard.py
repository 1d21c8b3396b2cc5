"""Choosing who gives way when memory runs short for all.

The kernel would kill the largest process, whoever's it is. So that a box of many small processes,
or of files in /dev/shm, can't have a neighbour killed, this acts a little before the kernel must.
"""

import logging
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import anyio
import psutil

from sandbox.boxes.linux.cgroups import memory_in_use
from sandbox.boxes.linux.resource_group import ResourceGroup, process_memory
from sandbox.boxes.linux.watch_list import WatchList
from schemas.config import MIB

logger = logging.getLogger(__name__)

#: About the most that programs allocate in a second. Checks come often enough to keep ahead of it.
_BYTES_PER_SECOND = 4096 * MIB
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.01, 1.0
#: What the host as a whole keeps available.
_HOST_RESERVE = 256 * MIB
#: A group under this size is no cause of a shortage, and killing it is no cure.
_SMALL_GROUP = 32 * MIB
#: Seconds for killed processes to give their memory back.
_TIME_TO_DIE = 0.1


class MemoryGuard:
    """Watches the memory of all groups.

    Args:
        budgets: Cgroups that hold the groups, each with the bytes at which memory counts as short.
        each: The most bytes that any group may use, if no cgroup enforces their limits.
    """

    def __init__(self, budgets: Mapping[Path, int], each: int | None) -> None:
        #: The bytes that could be used before memory is short, as of the last check.
        self._headroom = _BYTES_PER_SECOND
        self.groups = WatchList[ResourceGroup]()
        self._budgets = budgets
        self._each = each
        #: How much more may be allocated before a group could have passed its limit.
        self._slack = each or 0

    def watch(self, group: ResourceGroup) -> None:
        self._slack = min(self._slack, _limit(group))
        self.groups.add(group)

    async def has_room_for_another(self) -> bool:
        """Whether a new group could start without an old one having to give way."""
        if self._headroom >= _SMALL_GROUP:
            return True
        return await anyio.to_thread.run_sync(self._measure_headroom) >= _SMALL_GROUP

    async def run(self) -> None:
        while True:
            await self.groups.wait_for_any()
            await anyio.sleep(await anyio.to_thread.run_sync(self._check, list(self.groups)))

    def _check(self, groups: Collection[ResourceGroup]) -> float:
        """Kill what must be killed, and return the seconds until the next check."""
        began, before = time.monotonic(), self._headroom
        self._headroom = self._measure_headroom()
        self._slack -= abs(before - self._headroom)
        if self._headroom < 0 or (self._each and self._slack <= 0):
            pids = ResourceGroup.pids_of(groups)
            usage = {group: group.memory_bytes(pids[group]) for group in groups}
            largest = max(usage, key=usage.__getitem__)
            fullest = max(usage, key=lambda group: usage[group] - _limit(group))
            own_excess = usage[fullest] - _limit(fullest) if self._each else 0
            self._slack = max(-own_excess, _SMALL_GROUP)
            if own_excess > 0:
                self._slack = 0  # another may be over its limit too
                reason = f"it stayed over {fullest.limits.memory_mb} MB (box.limits.memory_mb)"
                _shrink(fullest, pids[fullest], own_excess, reason)
                return _TIME_TO_DIE
            if self._headroom < 0 and usage[largest] >= _SMALL_GROUP:
                logger.warning("Memory is short. Its largest user has %d MB", usage[largest] // MIB)
                reason = "the host's memory ran short, and it used the most"
                _shrink(largest, pids[largest], -self._headroom, reason)
                return _TIME_TO_DIE
        room = min(self._headroom, self._slack) if self._each else self._headroom
        interval = min(max(room / _BYTES_PER_SECOND, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        return max(interval, 2 * (time.monotonic() - began))

    def _measure_headroom(self) -> int:
        host = psutil.virtual_memory().available + psutil.swap_memory().free - _HOST_RESERVE
        return min([host, *(most - memory_in_use(path) for path, most in self._budgets.items())])


def _limit(group: ResourceGroup) -> int:
    return (group.limits.memory_mb or 0) * MIB


def _shrink(group: ResourceGroup, pids: list[int], excess: int, reason: str) -> None:
    """Kill a group's largest processes until `excess` bytes are freed, or end it if it has none."""
    sizes = {pid: process_memory(pid) for pid in pids}
    victims = []
    for pid in sorted(filter(group.is_expendable, pids), key=lambda pid: -sizes[pid]):
        if excess > 0:
            victims.append(pid)
            excess -= sizes[pid]
    if victims:
        group.kill(victims, "memory")
    else:
        group.evict(reason)
