"""Measuring boxes when someone asks, in no more than about a tenth of the time however often."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import anyio
from anyio import TaskHandle
from msgspec import Struct

from sandbox.boxes.box import SessionBox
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

_Part = RunningBox | ResourceGroup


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
    """The latest measurement of one box or group. Its times are monotonic."""

    reading: Reading | None = None
    cpu_percent: float | None = None
    taken_at: float = 0
    walked_at: float = 0
    due_at: float = 0

    def update(self, new: Reading) -> None:
        now = time.monotonic()
        if old := self.reading:
            spent = max(new.cpu_seconds - old.cpu_seconds, 0)
            self.cpu_percent = 100 * spent / (now - self.taken_at)
        self.reading, self.taken_at = new, now


class UsageMeter:
    """Each session's latest figures. What runs here is measured from outside; the rest is asked."""

    def __init__(self) -> None:
        self._samples: WeakKeyDictionary[_Part, _Sample] = WeakKeyDictionary()
        self._round: TaskHandle[None] | None = None

    def usage(self, box: SessionBox) -> Usage | None:
        samples = [self._samples.get(part, _Sample()) for part in _parts(box)]
        if not (readings := [sample.reading for sample in samples if sample.reading]):
            return None
        percents = [s.cpu_percent for s in samples if s.cpu_percent is not None]
        disks = [r.disk_bytes for r in readings if r.disk_bytes is not None]
        return Usage(
            memory_mb=round(sum(reading.memory_bytes for reading in readings) / MIB, 1),
            cpu_seconds=round(sum(reading.cpu_seconds for reading in readings), 2),
            cpu_percent=round(sum(percents), 1) if percents else None,
            disk_mb=round(sum(disks) / MIB, 1) if disks else None,
            age=round(time.monotonic() - min(s.taken_at for s in samples if s.reading), 1),
        )

    async def refresh(self, boxes: Iterable[SessionBox], background: Background) -> None:
        """Measure those whose figures are old, and wait a moment for that."""
        now = time.monotonic()
        samples = {p: self._samples.setdefault(p, _Sample()) for b in boxes for p in _parts(b)}
        if due := {part: sample for part, sample in samples.items() if sample.due_at <= now}:
            self._round = self._round or background.start(self._measure, due)
            with anyio.move_on_after(_WAIT_SECONDS):
                await self._round.wait()

    async def _measure(self, due: Mapping[_Part, _Sample]) -> None:
        began = time.monotonic()
        groups: dict[ResourceGroup, _Sample] = {}
        try:
            async with anyio.create_task_group() as tasks:
                for part, sample in due.items():
                    if isinstance(part, ResourceGroup):
                        groups[part] = sample
                    elif isinstance(disk := part.place.limits.checked_disk, BoxDisk):
                        groups[disk.group] = sample
                    elif _is_confined(part):
                        tasks.start_soon(_ask, part, sample)
                if groups:
                    await _measure_local(groups)
        finally:
            now, self._round = time.monotonic(), None
            for sample in due.values():
                sample.due_at = now + max(_FRESH_SECONDS, _REST * (now - began))


def _parts(box: SessionBox) -> list[_Part]:
    return [*box.host_groups, *([box.running] if box.running and box.running.ready else [])]


def _is_confined(box: RunningBox) -> bool:
    """A box with no limits is unconfined, and would report all of its host's processes."""
    return bool(box.place.limits.memory_mb or box.place.limits.disk_mb)


async def _ask(box: RunningBox, sample: _Sample) -> None:
    with anyio.move_on_after(_ROUND_SECONDS), suppress(ToolError):
        sample.update(await box.link.call(in_box.read_box, box.place.limits.disk_mb))


async def _measure_local(samples: Mapping[ResourceGroup, _Sample]) -> None:
    readings, changed = await anyio.to_thread.run_sync(_read_local, list(samples))
    for group, reading in readings.items():
        if isinstance(disk := group.limits.checked_disk, BoxDisk):
            is_known = samples[group].walked_at or disk not in changed
            reading.disk_bytes = disk.used if is_known else None
        samples[group].update(reading)
    # A walk of a box's files is dear. Only boxes that have run get one, in turns.
    deadline = time.monotonic() + _ROUND_SECONDS
    for disk in sorted(changed, key=lambda disk: samples[disk.group].walked_at):
        if time.monotonic() < deadline and not disk.is_gone:
            await disk.check()
            readings[disk.group].disk_bytes = disk.used
            samples[disk.group].walked_at = time.monotonic()


def _read_local(groups: list[ResourceGroup]) -> tuple[dict[ResourceGroup, Reading], set[BoxDisk]]:
    """Each group's memory and CPU time, and the disks that may have changed."""
    readings, changed = {}, set()
    for group, pids in ResourceGroup.pids_of(groups).items():
        readings[group] = in_box.read_processes(pids)
        readings[group].memory_bytes = group.memory_bytes(pids)
        disk = group.limits.checked_disk
        if isinstance(disk, BoxDisk) and disk.needs_walk(pids) is not False:
            changed.add(disk)
    return readings, changed
