"""Keeping local boxes to `disk_mb`, and the host's disk to its reserve, by periodic checks.

Asking the filesystem how full it is costs almost nothing, and measuring a box costs a walk of its
files. So a box is measured only once the filesystem has changed by half of what that box had left.
"""

import logging
import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from sandbox.boxes.disk import usage
from sandbox.boxes.disk.enforcement import (
    BUSY_WINDOW,
    BYTES_PER_SECOND,
    FILE_BYTES,
    HOST_RAN_SHORT,
    LEAST_CHANGE,
    SMALL_BOX,
    TOLERANCE,
    SteppedDisk,
    must_end_a_box,
)
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.concurrency.notifier import Notifier
from sandbox.in_box.proctable import send_signal

logger = logging.getLogger(__name__)

#: Seconds between samples: at the least while the filesystem changes, or is still; and at the most.
_BUSY_INTERVAL, _IDLE_INTERVAL, _LONGEST_INTERVAL = 0.01, 0.05, 1.0
#: A box that isn't writing in bulk is left unmeasured for this many times its last walk.
_REST = 5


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
        #: How much anyone has written or deleted on the filesystem, and how much of that deleted.
        self.changes = self.deletions = 0
        self.measurers = anyio.CapacityLimiter(4)
        self._folder, self._du_prefix = folder, du_prefix
        self._disks: set[BoxDisk] = set()
        self._disk_added = Notifier()
        self._stats = os.statvfs(folder)
        self.reserve = min(reserve, self._stats.f_blocks * self._stats.f_frsize // 10)
        #: The directories of large boxes that have ended, until they are deleted.
        self._ended: set[Path] = set()
        #: While the host is short: `headroom`, and each box's `written`, when that was noted.
        self._shortage: tuple[int, dict[BoxDisk, int]] | None = None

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
        """Keep a box to its limit for as long as the block lasts."""
        disk = BoxDisk(self, root, group)
        self._disks.add(disk)
        self._disk_added.notify()
        try:
            yield disk
        finally:
            self._disks.remove(disk)
            disk.is_gone = True
            if disk.used >= SMALL_BOX:
                self._ended.add(root)

    async def sample(self) -> None:
        """Ask the filesystem how full it is."""
        new = await anyio.to_thread.run_sync(os.statvfs, self._folder)
        old, self._stats = self._stats, new
        blocks, files = new.f_bfree - old.f_bfree, new.f_ffree - old.f_ffree
        for freed in (blocks * new.f_frsize, files * FILE_BYTES):
            self.changes += abs(freed)
            self.deletions += max(freed, 0)

    async def run(self) -> None:
        """Watch until cancelled."""
        async with anyio.create_task_group() as checks:
            while True:
                while not self._disks:
                    await self._disk_added.wait()
                began, changes = time.monotonic(), self.changes
                if self._ended:
                    self._ended -= await anyio.to_thread.run_sync(_missing, [*self._ended])
                await self.sample()
                if self.headroom < 0 or self._shortage:
                    await self._share_the_host()
                else:
                    due = [d for d in self._disks if d.is_due and not d.lock.locked()]
                    await self._start_checks(due, checks)
                room = min([self.headroom, *(disk.room for disk in self._disks)])
                shortest = _BUSY_INTERVAL if self.changes > changes else _IDLE_INTERVAL
                interval = max(room / 2 / BYTES_PER_SECOND, shortest, time.monotonic() - began)
                await anyio.sleep(min(interval, _LONGEST_INTERVAL if room > 0 else 2 * shortest))

    def measure(self, root: Path, pids: Sequence[int]) -> int:
        """The bytes that a box uses. This blocks."""
        # Under a quota, a directory reports that as if it were the filesystem.
        if self.has_quotas and (stats := os.statvfs(root)).f_blocks < self._stats.f_blocks:
            return (stats.f_blocks - stats.f_bfree) * stats.f_frsize
        content, files = usage.walk(root, self._du_prefix)
        return max(content + usage.in_deleted_files(pids, root.stat().st_dev), files * FILE_BYTES)

    async def _start_checks(self, due: list["BoxDisk"], checks: TaskGroup) -> list["BoxDisk"]:
        """Start measuring those of some boxes that need it, and return them."""
        changes = self.changes
        needs = await anyio.to_thread.run_sync(self._survey, due) if due else {}
        for disk, needs_walk in needs.items():
            if needs_walk:
                checks.start_soon(disk.check)
            elif needs_walk is not None:
                disk.changes_seen = changes
        return [disk for disk in needs if needs[disk]]

    def _survey(self, disks: list["BoxDisk"]) -> dict["BoxDisk", bool | None]:
        pids = ResourceGroup.pids_of(disk.group for disk in disks)
        return {disk: disk.needs_walk(pids[disk.group]) for disk in disks}

    async def _share_the_host(self) -> None:
        """While the host is short, stop the boxes that use most. If that fails, end the largest."""
        async with anyio.create_task_group() as brakes:
            # Every figure must be fresh, or a bystander might look the largest.
            async with anyio.create_task_group() as checks:
                stale = [d for d in self._disks if self.changes > d.changes_seen or d.lock.locked()]
                for disk in await self._start_checks(stale, checks):
                    brakes.start_soon(disk.pause_fast_writers)
            await self.sample()
            if self.headroom >= 0 or not self._ended:  # or the shortage may be about to pass
                await self._stop_the_largest()
                await self._stop_hidden_writer()
            brakes.cancel_scope.cancel()

    async def _stop_the_largest(self) -> None:
        disks, is_short = list(self._disks), self.headroom < 0
        largest = max(disks, key=lambda disk: disk.used, default=None)
        threshold = max(largest.used // 2, SMALL_BOX) if largest and is_short else math.inf
        for disk in disks:
            disk.note_shortage(is_short)
            if (disk.used >= threshold) != disk.crowds_host:
                disk.crowds_host = not disk.crowds_host
                await disk.enforce()
        if largest and largest.crowds_host and must_end_a_box(disks, self.headroom, self.reserve):
            self._ended.add(largest.root)
            await largest.evict(HOST_RAN_SHORT)

    async def _stop_hidden_writer(self) -> None:
        """Stop a box that uses up the reserve where no walk looks, such as in a writable mount."""
        if self.headroom < 0 and self._shortage:
            headroom, written = self._shortage
            hidden = {
                disk: disk.written - written.get(disk, 0) - disk.growth_in_shortage
                for disk in self._disks
            }
            lost = headroom - self.headroom - sum(disk.growth_in_shortage for disk in hidden)
            if lost <= self.reserve // 8:
                return
            for disk in hidden:
                if hidden[disk] > lost // 2:
                    await disk.kill_busy_processes()
        written = {disk: disk.written for disk in self._disks}
        self._shortage = (self.headroom, written) if self.headroom < 0 else None


class BoxDisk(SteppedDisk):
    """One local box's use of the disk."""

    def __init__(self, guard: DiskGuard, root: Path, group: ResourceGroup) -> None:
        super().__init__(
            size=guard.size, largest_file=guard.largest_file, has_quota=guard.has_quotas
        )
        self.root, self.group = root, group
        self.is_gone = False
        #: Held while it is measured.
        self.lock = anyio.Lock(fast_acquire=True)
        #: The bytes that its processes have written, to any file, as of its last measurement.
        self.written = 0
        #: The guard's counts, and each process's, when its last measurement began.
        self.changes_seen, self._deletions_seen = guard.changes, guard.deletions
        self._activity: dict[int, object] = {}
        self._writes: dict[int, int] = {}
        self._rests_until = 0.0
        self._guard = guard

    @property
    def room(self) -> int:
        """The bytes that it had left when it was last measured."""
        if self._guard.has_quotas:
            return self._guard.size
        return 0 if self.full else self._guard.size - self.used

    @property
    def is_due(self) -> bool:
        return self._guard.changes - self.changes_seen >= max(self.room // 2, LEAST_CHANGE)

    def needs_walk(self, pids: Sequence[int]) -> bool | None:
        """Whether it must be measured: False if it can't have changed, None if that can wait."""
        if self.lock.locked() or sum(self._new_writes(pids).values()) > TOLERANCE:
            return True
        if usage.activity(pids) == self._activity:
            return False
        return time.monotonic() > self._rests_until or None

    async def refresh(self) -> None:
        guard = self._guard
        await guard.sample()
        if self.crowds_host and guard.headroom >= 0:
            self.crowds_host = False
            await self.enforce()
        if self.full:
            needed = guard.deletions - self._deletions_seen > max(self.used - guard.size, 0)
        else:
            needed = self.is_due or self.lock.locked()
        if needed:
            await self.check()

    async def check(self) -> None:
        """Measure it, and stop or release its processes accordingly."""
        guard = self._guard
        async with self.lock, anyio.create_task_group() as brakes:
            brakes.start_soon(self.pause_fast_writers)
            await anyio.lowlevel.checkpoint()  # it notes the counts that measuring will replace
            self.changes_seen, self._deletions_seen = guard.changes, guard.deletions
            try:
                self.used = await anyio.to_thread.run_sync(self._measure, limiter=guard.measurers)
                await self.enforce()
            except OSError as error:
                if not self.is_gone:
                    logger.warning("A box's disk could not be measured: %s", error)
            brakes.cancel_scope.cancel()

    async def pause_fast_writers(self) -> None:
        """Until cancelled, pause the processes that may have written more than there was room for.

        A walk of many files takes seconds, in which one program could write gigabytes.
        """
        earlier, room = self._writes, min(self.room, self._guard.headroom)
        paused: list[int] = []

        def pause() -> None:
            writes = self._new_writes(self.group.pids(), earlier)
            if sum(writes.values()) > room:
                fast = [pid for pid in writes if writes[pid] > TOLERANCE and usage.is_running(pid)]
                paused.extend(filter(self.group.is_expendable, fast))
                send_signal(paused, signal.SIGSTOP)

        try:
            while True:
                await anyio.sleep(_BUSY_INTERVAL)
                await anyio.to_thread.run_sync(pause)
        finally:
            send_signal(paused, signal.SIGCONT)

    async def evict(self, reason: str) -> None:
        if not self.is_gone:
            await anyio.to_thread.run_sync(self.group.evict, reason)

    async def kill_busy_processes(self) -> None:
        def find_and_kill() -> None:
            before = usage.activity(self.group.pids())
            time.sleep(BUSY_WINDOW)
            after = usage.activity(self.group.pids())
            busy = {pid for pid in after if after[pid] != before.get(pid)}
            # A writer that we have paused doesn't look busy.
            busy |= {pid for pid in after if self._writes.get(pid) and not usage.is_running(pid)}
            if victims := list(filter(self.group.is_expendable, busy)):
                self.group.kill(victims, "disk")

        await anyio.to_thread.run_sync(find_and_kill)

    def _measure(self) -> int:
        began, pids = time.monotonic(), self.group.pids()
        self.written += sum(self._new_writes(pids).values())
        self._activity, self._writes = usage.activity(pids), usage.bytes_written(pids)
        used = self._guard.measure(self.root, pids)
        self._rests_until = time.monotonic() + _REST * (time.monotonic() - began)
        return used

    def _new_writes(
        self, pids: Sequence[int], since: dict[int, int] | None = None
    ) -> dict[int, int]:
        """The bytes that each process has written since the last measurement began."""
        since = self._writes if since is None else since
        writes = usage.bytes_written(pids)
        return {pid: max(writes[pid] - since.get(pid, 0), 0) for pid in writes}


def _missing(paths: list[Path]) -> set[Path]:
    return {path for path in paths if not path.exists()}
