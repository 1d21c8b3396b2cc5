"""Stopping a box whose disk a check has found full, wherever that box runs.

It is stopped in steps, each only if it grew in spite of the last:
its processes get a small RLIMIT_FSIZE; the busy ones are killed; the box is ended.
"""

import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import anyio

from sandbox.boxes.disk.in_box.usage import FILE_BYTES, Sample
from sandbox.boxes.link import Link
from sandbox.boxes.supervisor import gauges
from schemas.config import MIB
from schemas.errors import ToolError

#: About the most that programs write in a second. Checks come often enough to keep ahead of it.
BYTES_PER_SECOND = 4096 * MIB
#: Seconds between samples: at the least, while the filesystem changes; and at the most.
BUSY_INTERVAL, LONGEST_INTERVAL = 0.01, 1.0
#: The least change in the filesystem that has a box measured again.
LEAST_CHANGE = MIB // 4
#: What a fast program may write between two checks.
GRACE_BYTES = 256 * MIB
#: A box under this size is no cause of a shortage, and stopping it is no cure.
SMALL_BOX = 8 * MIB
#: Seconds over which a process must have run to count as busy.
BUSY_WINDOW = 0.05
#: What a full box may add, in files too small to be refused, before its busy processes are killed.
TOLERANCE = 4 * MIB
#: The RLIMIT_FSIZE of a full box. Small files can still be written.
_LARGEST_FILE_WHEN_FULL = 64 * 1024
#: Seconds to wait for a supervisor to restrict writes. One that doesn't meets the next step.
_SUPERVISOR_TIMEOUT = 0.5
HOST_RAN_SHORT = "the host's disk ran short (storage.reserve_mb), and it used most"


@dataclass(kw_only=True)
class DiskRules:
    """What holds for each of a provider's boxes, in bytes."""

    #: What it may use.
    size: int
    #: What it must leave free on the host's disk.
    reserve: int
    #: Its RLIMIT_FSIZE while it has room, if any.
    largest_file: int | None


class HostDisk:
    """The filesystem that holds boxes, as of its last sample. Sizes are in bytes."""

    def __init__(self, reserve: int) -> None:
        self.size = 0
        self.reserve = self._wanted_reserve = reserve
        #: What may be written before the reserve is touched.
        self.headroom = sys.maxsize
        #: How much anyone has written or deleted on it, and how much of that deleted.
        self.changes = self.deletions = 0
        self._last: Sample | None = None

    def update(self, new: Sample) -> None:
        old, self._last = self._last or new, new
        self.size = new.size
        self.reserve = min(self._wanted_reserve, new.size // 10)
        self.headroom = new.free - self.reserve
        for freed in (old.used - new.used, (old.files - new.files) * FILE_BYTES):
            self.changes += abs(freed)
            self.deletions += max(freed, 0)

    @property
    def is_short(self) -> bool:
        return self.headroom < 0

    @property
    def is_very_short(self) -> bool:
        """Whether half the reserve is gone. The first half is for boxes that use little."""
        return self.headroom < -self.reserve // 2


class SteppedDisk(ABC):
    """A `CheckedDisk`. A subclass measures `used`, then calls `enforce`.

    Args:
        has_quota: Whether the kernel keeps it to its size.
    """

    def __init__(self, rules: DiskRules, host: HostDisk, *, has_quota: bool) -> None:
        self.link: Link | None = None
        self.used = 0
        self.full = self.crowds_host = False
        self.host = host
        #: The host's `changes` when it was last measured, or seen to be idle.
        self.changes_seen = host.changes
        self._size, self._has_quota = rules.size, has_quota
        self._largest_file = rules.largest_file or resource.RLIM_INFINITY
        #: What it used when the host's disk was first seen to be short. None while it isn't.
        self.used_at_shortage: int | None = None
        self._used_when_full = self._used_when_stopped = 0
        #: Whether it is full, but may write again until it is next seen to grow.
        self._on_probation = False

    async def before_call(self) -> None:
        # `rm -r build && make` would start to write before any check could see the room it made.
        await self.refresh()
        if self.full and not self._on_probation:
            self._on_probation = True
            await self._restrict_writes(self._largest_file)

    async def resize(self, size: int) -> None:
        if size != self._size:
            self._size = size
            await self.enforce()

    async def enforce(self) -> None:
        """Stop or release the box's processes, according to `used` and `crowds_host`."""
        size, was_full = self._size, self.full
        self.full = self.crowds_host or (self.used >= size and not self._has_quota)
        growth = self.used - self._used_when_stopped
        if not self.full:
            if was_full:
                await self._restrict_writes(self._largest_file)
        elif not was_full:
            self._used_when_full = self.used
            await self._stop_writes()
        elif self.used - self._used_when_full > size + 4 * GRACE_BYTES:
            await self.evict(f"it kept writing, far past {size // MIB} MB (box.limits.disk_mb)")
        elif self._on_probation and growth > 0:
            await self._stop_writes()
        elif growth > TOLERANCE:
            self._used_when_stopped = self.used
            await self.kill_busy_processes()
        else:
            self._used_when_stopped = min(self._used_when_stopped, self.used)

    def note_shortage(self, host_is_short: bool) -> None:
        """Call this with fresh figures, whenever the host's disk is looked at."""
        if not host_is_short:
            self.used_at_shortage = None
        elif self.used_at_shortage is None:
            self.used_at_shortage = self.used

    @property
    def growth_in_shortage(self) -> int:
        return 0 if self.used_at_shortage is None else max(self.used - self.used_at_shortage, 0)

    @abstractmethod
    async def refresh(self) -> None:
        """Bring `full` up to date."""

    @abstractmethod
    async def evict(self, reason: str) -> None:
        """End the box. Its calls then fail with this reason."""

    @abstractmethod
    async def kill_busy_processes(self) -> None:
        """Kill those that are running, and have the next failing call name the disk."""

    async def _stop_writes(self) -> None:
        self._used_when_stopped, self._on_probation = self.used, False
        await self._restrict_writes(_LARGEST_FILE_WHEN_FULL)

    async def _restrict_writes(self, largest_file: int) -> None:
        """The supervisor does it, as root may lack the capability to limit another's process."""
        with anyio.move_on_after(_SUPERVISOR_TIMEOUT), suppress(ToolError):
            if self.link:
                # The channel is left open if the wait is cut short, so that the work is still done.
                await self.link.open(gauges.restrict_writes, self.full, largest_file).result()


def crowding_size(disks: Collection[SteppedDisk]) -> int:
    """The use at which a box is among those that use most, and is stopped in a shortage."""
    return max([SMALL_BOX, *(disk.used // 2 for disk in disks)])


def must_end_a_box(disks: Collection[SteppedDisk], host: HostDisk) -> bool:
    """Whether half the reserve is gone, and to boxes. None is ended for what others write."""
    return host.is_very_short and sum(d.growth_in_shortage for d in disks) > host.reserve // 8
