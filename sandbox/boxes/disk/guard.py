"""Keeping local boxes to `disk_mb`, and the host's disk to its reserve, by periodic checks.

Asking the filesystem how full it is costs almost nothing, and measuring a box costs a walk of its
files. So a box is measured only once the filesystem has changed by half of what that box had left.
"""

import logging
import math
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import filterfalse
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from sandbox.boxes.disk.enforcement import (
    BUSY_INTERVAL,
    BYTES_PER_SECOND,
    HOST_RAN_SHORT,
    LEAST_CHANGE,
    LONGEST_INTERVAL,
    SMALL_BOX,
    TOLERANCE,
    DiskRules,
    HostDisk,
    SteppedDisk,
    crowding_size,
    must_end_a_box,
)
from sandbox.boxes.disk.in_box import usage
from sandbox.boxes.disk.writers import Writers, bytes_written
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.boxes.linux.watch_list import WatchList
from sandbox.in_box import SYSTEM_PATH

logger = logging.getLogger(__name__)

#: The fewest seconds between samples while the filesystem is still.
_IDLE_INTERVAL = 0.05
#: A box that isn't writing in bulk is left unmeasured for this many times its last walk.
_REST = 5
#: A walk of fewer takes milliseconds.
_FEW_FILES = 5000


class DiskGuard:
    """Watches the filesystem that holds the boxes' folder.

    Args:
        du_prefix: What lets `du` read directories that a box has made unreadable.
        has_quotas: Whether the kernel keeps each box to its size, and counts what it uses.
    """

    def __init__(
        self, folder: Path, rules: DiskRules, du_prefix: Sequence[str], *, has_quotas: bool
    ) -> None:
        self.rules, self.du_prefix, self.has_quotas = rules, du_prefix, has_quotas
        self.size = rules.size
        self.host = HostDisk(rules.reserve)
        self.host.update(usage.sample(str(folder)))
        self.measurers = anyio.CapacityLimiter(4)
        self._folder = folder
        self._disks = WatchList[BoxDisk]()
        #: The directories of large boxes that have ended, and their bytes, until they are deleted.
        self._ended: dict[Path, int] = {}
        #: While the host is short: `headroom`, and what each box had written, as last noted.
        self._shortage: tuple[int, dict[BoxDisk, int]] | None = None

    async def has_room_for_another(self) -> bool:
        """Whether a new box may start."""
        if self.host.is_very_short:
            await self.sample()
        return not self.host.is_very_short

    @contextmanager
    def watching(
        self,
        root: Path,
        group: ResourceGroup,
        rules: DiskRules | None = None,
        *,
        is_kept: bool = False,
    ) -> Iterator["BoxDisk"]:
        """Keep a box to its own `rules`, or else the usual ones, while the block lasts.

        Args:
            is_kept: Whether its directory outlives it. Such a one has no quota.
        """
        disk = BoxDisk(self, root, group, rules or self.rules, is_kept=is_kept)
        self._disks.add(disk)
        try:
            yield disk
        finally:
            self._disks.remove(disk)
            disk.is_gone = True
            if not self._disks:  # nobody watches now, so what was noted would go stale
                self._shortage = None
            if disk.used >= SMALL_BOX and not is_kept:
                self._ended[root] = disk.used

    async def sample(self) -> None:
        """Ask the filesystem how full it is."""
        for root in list(self._ended):
            if not await anyio.Path(root).exists():
                # Its deletion may have cancelled out as much that another box wrote meanwhile.
                self.host.changes += self._ended.pop(root, 0)
        self.host.update(await anyio.to_thread.run_sync(usage.sample, str(self._folder)))

    async def run(self) -> None:
        """Watch until cancelled."""
        async with anyio.create_task_group() as checks:
            while True:
                await self._disks.wait_for_any()
                began, changes = time.monotonic(), self.host.changes
                await self.sample()
                if self.host.is_short or self._shortage:
                    await self._share_the_host()
                else:
                    due = [d for d in self._disks if d.is_due and not d.lock.locked()]
                    await self._start_checks(due, checks)
                room = min([self.host.headroom, *(disk.room for disk in self._disks)])
                shortest = BUSY_INTERVAL if self.host.changes > changes else _IDLE_INTERVAL
                interval = max(room / 2 / BYTES_PER_SECOND, shortest, time.monotonic() - began)
                await anyio.sleep(min(interval, LONGEST_INTERVAL if room > 0 else 2 * shortest))

    async def _start_checks(self, due: list["BoxDisk"], checks: TaskGroup) -> list["BoxDisk"]:
        """Start measuring those of some boxes that need it, and return them."""
        changes = self.host.changes
        needs = await anyio.to_thread.run_sync(_survey, due) if due else {}
        for disk, needs_walk in needs.items():
            if needs_walk:
                checks.start_soon(disk.check)
            elif needs_walk is not None:
                disk.changes_seen = changes
        return [disk for disk in needs if needs[disk]]

    async def _share_the_host(self) -> None:
        """While the host is short, stop the boxes that use most. If that fails, end the largest."""
        async with anyio.create_task_group() as brakes:
            # Every figure must be fresh, or a bystander might look the largest.
            async with anyio.create_task_group() as checks:
                changes = self.host.changes
                stale = [d for d in self._disks if changes > d.changes_seen or d.lock.locked()]
                for disk in await self._start_checks(stale, checks):
                    brakes.start_soon(disk.pause_fast_writers)
            await self.sample()
            headroom = self.host.headroom  # read once, as any box's call may take a new sample
            if headroom >= 0 or not self._ended:  # or the shortage may be about to pass
                await self._stop_the_largest(is_short=headroom < 0)
                await self._stop_hidden_writer(headroom)
            brakes.cancel_scope.cancel()

    async def _stop_the_largest(self, *, is_short: bool) -> None:
        disks = list(self._disks)
        threshold = crowding_size(disks) if is_short else math.inf
        for disk in disks:
            disk.note_shortage(is_short)
            if (disk.used >= threshold) != disk.crowds_host:
                disk.crowds_host = not disk.crowds_host
                await disk.enforce()
        largest = max(disks, key=lambda disk: disk.used, default=None)
        if largest and largest.crowds_host and must_end_a_box(disks, self.host):
            if not largest.is_kept:
                self._ended[largest.root] = largest.used
            await largest.evict(HOST_RAN_SHORT)

    async def _stop_hidden_writer(self, headroom: int) -> None:
        """Stop a box that uses up the reserve where no walk looks, such as in a writable mount."""
        written = {disk: sum(disk.writers.counts.values()) for disk in self._disks}
        if headroom < 0 and self._shortage:
            headroom_before, written_before = self._shortage
            lost = headroom_before - headroom - sum(disk.growth_in_shortage for disk in written)
            if lost <= self.host.reserve // 8:
                return
            for disk in written:
                hidden = written[disk] - written_before.get(disk, 0) - disk.growth_in_shortage
                if hidden > lost // 2:
                    await disk.kill_busy_processes()
        self._shortage = (headroom, written) if headroom < 0 and written else None


class BoxDisk(SteppedDisk):
    """One local box's use of the disk."""

    def __init__(
        self, guard: DiskGuard, root: Path, group: ResourceGroup, rules: DiskRules, *, is_kept: bool
    ) -> None:
        super().__init__(rules, guard.host, has_quota=guard.has_quotas and not is_kept)
        self.root, self.group, self.is_kept = root, group, is_kept
        self.writers = Writers(group)
        self.is_gone = False
        #: Held while it is measured.
        self.lock = anyio.Lock(fast_acquire=True)
        #: The host's `deletions`, and each process's activity, when its last measurement began.
        self._deletions_seen = self.host.deletions
        self._activity: dict[int, bytes] = {}
        self._rests_until = 0.0
        self._files = 0
        self._guard = guard

    @property
    def room(self) -> int:
        """The bytes that it had left when it was last measured."""
        if self._has_quota:
            return self._size
        return 0 if self.full else self._size - self.used

    @property
    def is_due(self) -> bool:
        return self.host.changes - self.changes_seen >= max(self.room // 2, LEAST_CHANGE)

    def needs_walk(self, pids: Sequence[int]) -> bool | None:
        """Whether it must be measured: False if it can't have changed, None if that can wait."""
        writes = bytes_written(pids, since=self.writers.counts)
        if self.lock.locked() or sum(writes.values()) > TOLERANCE:
            return True
        if usage.activity(pids) == self._activity:
            return False
        return time.monotonic() > self._rests_until or None

    async def refresh(self) -> None:
        await self._guard.sample()
        if self.crowds_host and not self.host.is_short:
            self.crowds_host = False
            await self.enforce()
        if self.full:
            # A neighbour's writes can hide its deletions, so a walk is spared only if it is costly.
            is_affordable = self._files < _FEW_FILES or time.monotonic() > self._rests_until
            freed = self.host.deletions - self._deletions_seen
            needed = is_affordable or freed > max(self.used - self._size, 0)
        else:
            needed = self.is_due or self.lock.locked()
        if needed:
            await self.check()

    async def check(self) -> None:
        """Measure it, and stop or release its processes accordingly."""
        async with self.lock, anyio.create_task_group() as brakes:
            brakes.start_soon(self.pause_fast_writers)
            await anyio.lowlevel.checkpoint()  # it notes the counts that measuring will replace
            self.changes_seen, self._deletions_seen = self.host.changes, self.host.deletions
            try:
                limiter = self._guard.measurers
                self.used = await anyio.to_thread.run_sync(self._measure, limiter=limiter)
                await self.enforce()
            except OSError as error:
                if not self.is_gone:
                    logger.warning("A box's disk could not be measured: %s", error)
            brakes.cancel_scope.cancel()

    async def pause_fast_writers(self) -> None:
        await self.writers.pause_fast(min(self.room, self.host.headroom))

    async def evict(self, reason: str) -> None:
        if not self.is_gone:
            await anyio.to_thread.run_sync(self.group.evict, reason)

    async def kill_busy_processes(self) -> None:
        await anyio.to_thread.run_sync(self.writers.kill_busy)

    def _measure(self) -> int:
        began, pids = time.monotonic(), self.group.pids()
        self._activity, self.writers.counts = usage.activity(pids), bytes_written(pids)
        # Under a quota, a directory reports that as if it were the filesystem.
        if self._has_quota and (own := usage.sample(str(self.root))).size < self.host.size:
            return own.used
        content, self._files = _walk(self.root, self._guard.du_prefix)
        content += self._in_deleted_files(pids)
        self._rests_until = time.monotonic() + _REST * (time.monotonic() - began)
        return max(content, self._files * usage.FILE_BYTES)

    def _in_deleted_files(self, pids: list[int]) -> int:
        devices = {self.root.stat().st_dev}
        for pid in filterfalse(self.group.is_expendable, pids):
            with suppress(OSError):  # the supervisor's may be an overlay, with a device of its own
                if os.readlink(f"/proc/{pid}/ns/pid") != os.readlink("/proc/self/ns/pid"):
                    devices.add(os.stat(f"/proc/{pid}/root").st_dev)
        # An ordinary user may not list the descriptors of a box's other users.
        others = [pid for pid in pids if not os.access(f"/proc/{pid}/fd", os.R_OK)]
        unseen = _in_deleted_files_of(others, devices, self._guard.du_prefix) if others else 0
        return usage.in_deleted_files(pids, devices) + unseen


def _in_deleted_files_of(pids: list[int], devices: set[int], prefix: Sequence[str]) -> int:
    command = [*prefix, "find", "-L", *(f"/proc/{pid}/fd" for pid in pids), "-maxdepth", "1"]
    command += ["-type", "f", "-links", "0", "-printf", r"%D %i %b\n"]
    listing = subprocess.run(command, capture_output=True, env={"PATH": SYSTEM_PATH}).stdout
    files = {tuple(map(int, line.split())) for line in listing.splitlines()}
    return sum(blocks * 512 for device, _, blocks in files if device in devices)


def _survey(disks: list[BoxDisk]) -> dict[BoxDisk, bool | None]:
    pids = ResourceGroup.pids_of(disk.group for disk in disks)
    return {disk: disk.needs_walk(pids[disk.group]) for disk in disks}


def _walk(root: Path, prefix: Sequence[str]) -> tuple[int, int]:
    """Return the bytes and the number of files below a directory. `prefix` goes before `du`."""
    with ExitStack() as running:
        walks = [
            running.enter_context(
                subprocess.Popen(
                    [*prefix, "du", "-sx", unit, root],
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={"PATH": SYSTEM_PATH},
                )
            )
            for unit in ("-B1", "--inodes")
        ]
        # It also fails when a file vanishes as it looks, but then it still gives a total.
        content, files = (du.communicate()[0] for du in walks)
    if not (content and files):
        raise OSError(f"`du` could not measure {root}. Is it GNU's?")
    return int(content.split()[0]), int(files.split()[0])
