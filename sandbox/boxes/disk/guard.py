"""Keeping boxes on disk to `disk_mb`, and the host's disk to its reserve, by periodic checks.

Asking the filesystem how full it is costs almost nothing, and measuring a box costs a walk of its
files. So a box is measured only once the filesystem has changed by as much as that box had left.
"""

import logging
import math
import os
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import psutil
from anyio.abc import TaskGroup

from sandbox.boxes.disk.enforcement import (
    BUSY_WINDOW,
    BYTES_PER_SECOND,
    FILE_BYTES,
    HOST_RAN_SHORT,
    LEAST_CHANGE,
    SMALL_BOX,
    TIME_TO_DELETE,
    SteppedDisk,
)
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.concurrency.notifier import Notifier
from sandbox.in_box import SYSTEM_PATH

logger = logging.getLogger(__name__)

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.01, 1.0


class DiskGuard:
    """Watches the filesystem that holds the boxes' folder.

    Args:
        size: The bytes that one box may use.
        reserve: The bytes that boxes must leave free.
        largest_file: The RLIMIT_FSIZE of a box that has room.
        du_prefix: What lets `du` read directories that a box has made unreadable.
        has_quotas: Whether the kernel keeps each box to its size, and counts what it uses.
    """

    def __init__(
        self,
        folder: Path,
        *,
        size: int,
        reserve: int,
        largest_file: int,
        du_prefix: Sequence[str],
        has_quotas: bool,
    ) -> None:
        self.size, self.largest_file, self.has_quotas = size, largest_file, has_quotas
        #: How much has been written or deleted on the filesystem, by anyone, as far as we saw.
        self.changes = 0
        self.measurers = anyio.CapacityLimiter(4)
        self._folder, self._du_prefix = folder, du_prefix
        self._disks: set[BoxDisk] = set()
        self._disk_added = Notifier()
        self._stats = os.statvfs(folder)
        self.reserve = min(reserve, self._stats.f_blocks * self._stats.f_frsize // 10)
        #: Until then, the files of a large box that has ended may still be taking up room.
        self._deleting_until = 0.0

    @property
    def headroom(self) -> int:
        """The bytes that may be written before the reserve is touched, as of the last sample."""
        stats = self._stats
        free = stats.f_bavail * stats.f_frsize
        if stats.f_files:  # some filesystems have no fixed number of files
            free = min(free, stats.f_favail * FILE_BYTES)
        return free - self.reserve

    async def has_room_for_another(self) -> bool:
        """Whether a new box may start. The reserve's first half is for boxes that use little."""
        if self.headroom < -self.reserve // 2:
            await self.sample()
        return self.headroom >= -self.reserve // 2

    @contextmanager
    def watching(self, root: Path, group: ResourceGroup) -> Iterator["BoxDisk"]:
        disk = BoxDisk(self, root, group)
        self._disks.add(disk)
        self._disk_added.notify()
        try:
            yield disk
        finally:
            self._disks.remove(disk)
            disk.is_gone = True
            if disk.crowds_host:
                self._deleting_until = time.monotonic() + TIME_TO_DELETE

    async def sample(self) -> None:
        """Ask the filesystem how full it is."""
        new = await anyio.to_thread.run_sync(os.statvfs, self._folder)
        old, self._stats = self._stats, new
        blocks, files = abs(new.f_bfree - old.f_bfree), abs(new.f_ffree - old.f_ffree)
        self.changes += blocks * new.f_frsize + files * FILE_BYTES

    async def run(self) -> None:
        async with anyio.create_task_group() as checks:
            while True:
                while not self._disks:
                    await self._disk_added.wait()
                await self.sample()
                began = time.monotonic()
                if self.headroom < 0 or any(disk.crowds_host for disk in self._disks):
                    await self._share_the_host()
                else:
                    due = [d for d in self._disks if d.slack <= 0 and not d.lock.locked()]
                    await self._start_checks(due, checks)
                room = min([self.headroom, *(disk.slack for disk in self._disks)])
                interval = min(max(room / BYTES_PER_SECOND, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
                await anyio.sleep(max(interval, time.monotonic() - began))

    def measure(self, root: Path, pids: Iterable[int]) -> int:
        """The bytes that a box uses. This blocks."""
        if self.has_quotas:  # then a directory reports its quota as if that were the filesystem
            stats = os.statvfs(root)
            used = (stats.f_blocks - stats.f_bfree) * stats.f_frsize
            return used if stats.f_blocks < self._stats.f_blocks else self._du(root, "-B1")
        content = self._du(root, "-B1") + _deleted_but_open(pids, os.stat(root).st_dev)
        return max(content, self._du(root, "--inodes") * FILE_BYTES)

    def _du(self, root: Path, unit: str) -> int:
        command = [*self._du_prefix, "du", "-sx", unit, str(root)]
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env={"PATH": SYSTEM_PATH}
        )
        # It also fails when a file vanishes as it looks, but then it still gives a total.
        if not done.stdout:
            raise OSError(f"`du {unit}` could not measure {root}. Is it GNU's?")
        return int(done.stdout.split()[0])

    async def _start_checks(self, due: list["BoxDisk"], checks: TaskGroup) -> None:
        changes = self.changes
        active = await anyio.to_thread.run_sync(_that_have_run, due) if due else set()
        for disk in due:
            if disk in active or disk.lock.locked():
                checks.start_soon(disk.check)
            else:
                disk.changes_seen = changes

    async def _share_the_host(self) -> None:
        """While the host is short, stop the boxes that use most. If that fails, end the largest."""
        # Every figure must be fresh, or a bystander might look the largest.
        async with anyio.create_task_group() as checks:
            stale = [d for d in self._disks if self.changes > d.changes_seen or d.lock.locked()]
            await self._start_checks(stale, checks)
        await self.sample()
        largest = max(self._disks, key=lambda disk: disk.used, default=None)
        if largest is None or (self.headroom < 0 and time.monotonic() < self._deleting_until):
            return
        threshold = max(largest.used // 2, SMALL_BOX) if self.headroom < 0 else math.inf
        for disk in list(self._disks):
            if (disk.used >= threshold) != disk.crowds_host:
                disk.crowds_host = not disk.crowds_host
                await disk.enforce()
        if largest.crowds_host and self.headroom < -self.reserve // 2:
            await largest.evict(HOST_RAN_SHORT)


class BoxDisk(SteppedDisk):
    """One box's use of the disk."""

    def __init__(self, guard: DiskGuard, root: Path, group: ResourceGroup) -> None:
        super().__init__(
            size=guard.size, largest_file=guard.largest_file, has_quota=guard.has_quotas
        )
        self.group = group
        self.is_gone = False
        #: Held while it is measured.
        self.lock = anyio.Lock(fast_acquire=True)
        #: How much each of its processes had run, and the guard's `changes`, when last measured.
        self.activity: dict[int, object] = {}
        self.changes_seen = guard.changes
        self._guard, self._root = guard, root

    @property
    def slack(self) -> int:
        """How much the filesystem may change before this box needs measuring."""
        if self._guard.has_quotas:
            return self._guard.size
        room = 0 if self.full else self._guard.size - self.used
        return max(room, LEAST_CHANGE) - (self._guard.changes - self.changes_seen)

    async def refresh(self) -> None:
        await self._guard.sample()
        if self.crowds_host and self._guard.headroom >= 0:
            self.crowds_host = False
            await self.enforce()
        changed = self._guard.changes > self.changes_seen
        if self.lock.locked() or self.slack <= 0 or (self.full and changed):
            await self.check()

    async def check(self) -> None:
        """Measure it, and stop or release its processes accordingly."""
        async with self.lock:
            self.changes_seen = self._guard.changes
            try:
                used = await anyio.to_thread.run_sync(self._measure, limiter=self._guard.measurers)
            except OSError as error:
                if not self.is_gone:
                    logger.warning("A box's disk could not be measured: %s", error)
                return
            self.used = used
            await self.enforce()

    async def evict(self, reason: str) -> None:
        if not self.is_gone:
            await anyio.to_thread.run_sync(self.group.evict, reason)

    def _measure(self) -> int:
        pids = self.group.pids()
        self.activity = _activity(pids)
        return self._guard.measure(self._root, pids)

    async def _kill_busy_processes(self) -> None:
        await anyio.to_thread.run_sync(self._find_and_kill_busy)

    def _find_and_kill_busy(self) -> None:
        before = _activity(self.group.pids())
        time.sleep(BUSY_WINDOW)
        after = _activity(self.group.pids())
        busy = [pid for pid in after if after[pid] != before.get(pid)]
        if victims := list(filter(self.group.is_expendable, busy)):
            self.group.kill(victims, "disk")


def _that_have_run(disks: list[BoxDisk]) -> set[BoxDisk]:
    """Those whose processes have run since they were measured. The others can't have changed."""
    pids = ResourceGroup.pids_of(disk.group for disk in disks)
    return {disk for disk in disks if _activity(pids[disk.group]) != disk.activity}


def _activity(pids: Iterable[int]) -> dict[int, object]:
    """For each process, a value that changes whenever it or a child of it runs."""
    activity: dict[int, object] = {}
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            activity[pid] = (process.cpu_times(), process.num_ctx_switches())
    return activity


def _deleted_but_open(pids: Iterable[int], device: int) -> int:
    """The bytes in files that have no name, which `du` can't find."""
    sizes = {}
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    file = descriptor.stat()
                    if file.st_dev == device and file.st_nlink == 0:
                        sizes[file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())
