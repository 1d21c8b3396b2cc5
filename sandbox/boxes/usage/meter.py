"""Measuring boxes when someone asks, in no more than about a tenth of the time however often."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import anyio
from anyio import TaskHandle
from msgspec import Struct

from sandbox.boxes.disk.guard import BoxDisk
from sandbox.boxes.instance import RunningBox
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.boxes.usage import in_box
from sandbox.boxes.usage.in_box import Reading
from sandbox.concurrency.background import Background
from schemas.config import MIB
from schemas.errors import ToolError

#: Figures are good for this many seconds, or for `_REST` times what their round took.
_FRESH_SECONDS, _REST = 1, 10
#: How long a caller waits for new figures, before it takes the old ones.
_WAIT_SECONDS = 0.5
#: The seconds that a round gives to asking boxes, and to walking their files.
_ROUND_SECONDS = 1


class Usage(Struct):
    memory_mb: float
    cpu_seconds: float
    #: Since the measurement before, where 100 is one core. None at the first.
    cpu_percent: float | None
    disk_mb: float | None
    #: The seconds since it was measured.
    age: float


@dataclass
class _Sample:
    reading: Reading | None = None
    cpu_percent: float | None = None
    taken_at: float = 0
    walked_at: float = 0
    due_at: float = 0

    def update(self, new: Reading) -> None:
        now = time.monotonic()
        if old := self.reading:
            spent = max(new.cpu_seconds - old.cpu_seconds, 0)
            self.cpu_percent = round(100 * spent / (now - self.taken_at), 1)
        self.reading, self.taken_at = new, now


class UsageMeter:
    """The latest figures of each box. Local ones are measured from outside; others are asked."""

    def __init__(self) -> None:
        self._samples: WeakKeyDictionary[RunningBox, _Sample] = WeakKeyDictionary()
        self._round: TaskHandle[None] | None = None

    def usage(self, box: RunningBox | None) -> Usage | None:
        sample = self._samples.get(box) if box else None
        if not sample or not (reading := sample.reading):
            return None
        return Usage(
            memory_mb=round(reading.memory_bytes / MIB, 1),
            cpu_seconds=round(reading.cpu_seconds, 2),
            cpu_percent=sample.cpu_percent,
            disk_mb=None if reading.disk_bytes is None else round(reading.disk_bytes / MIB, 1),
            age=round(time.monotonic() - sample.taken_at, 1),
        )

    async def refresh(self, boxes: Iterable[RunningBox | None], background: Background) -> None:
        """Measure those whose figures are old, and wait a moment for that."""
        now = time.monotonic()
        samples = {b: self._samples.setdefault(b, _Sample()) for b in boxes if b and b.ready}
        if due := {box: sample for box, sample in samples.items() if sample.due_at <= now}:
            self._round = self._round or background.start(self._measure, due)
            with anyio.move_on_after(_WAIT_SECONDS):
                await self._round.wait()

    async def _measure(self, due: Mapping[RunningBox, _Sample]) -> None:
        began = time.monotonic()
        local: dict[BoxDisk, _Sample] = {}
        try:
            async with anyio.create_task_group() as tasks:
                for box, sample in due.items():
                    limits = box.place.limits
                    if isinstance(limits.checked_disk, BoxDisk):
                        local[limits.checked_disk] = sample
                    elif limits.disk_mb:  # an unconfined box would see all of its host
                        tasks.start_soon(_ask, box, limits.disk_mb, sample)
                if local:
                    await _measure_local(local)
        finally:
            now, self._round = time.monotonic(), None
            for sample in due.values():
                sample.due_at = now + max(_FRESH_SECONDS, _REST * (now - began))


async def _ask(box: RunningBox, disk_mb: int, sample: _Sample) -> None:
    with anyio.move_on_after(_ROUND_SECONDS), suppress(ToolError):
        sample.update(await box.link.call(in_box.read_box, disk_mb))


async def _measure_local(samples: Mapping[BoxDisk, _Sample]) -> None:
    readings = await anyio.to_thread.run_sync(_read_local, list(samples))
    for disk, (reading, _) in readings.items():
        reading.disk_bytes = disk.used if samples[disk].walked_at else None
        samples[disk].update(reading)
    # A walk of a box's files is dear. Only boxes that have run get one, in turns.
    deadline = time.monotonic() + _ROUND_SECONDS
    for disk in sorted(samples, key=lambda disk: samples[disk].walked_at):
        reading, may_have_changed = readings[disk]
        if may_have_changed and (disk.is_gone or time.monotonic() > deadline):
            continue
        if may_have_changed:
            await disk.check()
        reading.disk_bytes, samples[disk].walked_at = disk.used, time.monotonic()


def _read_local(disks: list[BoxDisk]) -> dict[BoxDisk, tuple[Reading, bool]]:
    pids = ResourceGroup.pids_of(disk.group for disk in disks)
    found = {}
    for disk in disks:
        reading = in_box.read_processes(pids[disk.group])
        reading.memory_bytes = disk.group.memory_bytes(pids[disk.group])
        found[disk] = reading, disk.needs_walk(pids[disk.group]) is not False
    return found
