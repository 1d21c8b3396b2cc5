"""Keeping containers to `disk_mb`, and the engine's disk to its reserve, by periodic checks.

The engine may be on another machine, and its processes are not ours to signal. So each box's
supervisor says how full the filesystem is, and restrains the writers. A box is measured once the
filesystem has changed by as much as the box had left. In case its supervisor lies or hangs, the
engine measures it every so often anyway, and ending it needs no help from inside.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

import anyio

from sandbox.boxes.disk.enforcement import (
    BUSY_INTERVAL,
    BUSY_WINDOW,
    BYTES_PER_SECOND,
    HOST_RAN_SHORT,
    LEAST_CHANGE,
    LONGEST_INTERVAL,
    DiskRules,
    HostDisk,
    SteppedDisk,
    crowding_size,
    must_end_a_box,
)
from sandbox.boxes.link import AsyncFunction
from sandbox.boxes.providers.base import Place
from sandbox.boxes.providers.docker.image_plan import ImagePlan
from sandbox.boxes.providers.docker.in_box import container_disk
from schemas.errors import ToolError

P = ParamSpec("P")
T = TypeVar("T")

#: The fewest seconds between samples while the box is idle.
_IDLE_INTERVAL = 0.1
_SUPERVISOR_TIMEOUT = 5
#: Seconds for the engine to delete the files of an ended box.
_TIME_TO_DELETE = 5


@dataclass(kw_only=True)
class EngineDisks:
    """The disks of one engine's boxes, and what holds for all of them."""

    #: The bytes that they must leave free.
    reserve: int
    #: Seconds.
    longest_unmeasured: float
    disks: set["ContainerDisk"] = field(default_factory=set)
    #: Until then, the files of a large box that has ended may still be taking up room.
    deleting_until: float = 0


class ContainerDisk(SteppedDisk):
    """One container's use of the disk.

    Args:
        measure_layer: Asks the engine how much the container has added to its image.
        end: Ends the box, for a reason.
    """

    def __init__(
        self,
        engine: EngineDisks,
        rules: DiskRules,
        plan: ImagePlan,
        place: Place,
        measure_layer: Callable[[], Awaitable[int]],
        end: Callable[[str], Awaitable[None]],
    ) -> None:
        host = HostDisk(rules.reserve)  # its own, so that no box is judged by what another reports
        super().__init__(rules, host, has_quota=plan.has_quota and not plan.volumes)
        self._engine, self._plan, self._place = engine, plan, place
        self._measure_layer, self._end = measure_layer, end
        self._lock = anyio.Lock(fast_acquire=True)
        self._activity: int | None = None
        self._measured_at = anyio.current_time()
        self._layer_bytes = 0

    async def watch(self) -> None:
        self._engine.disks.add(self)
        try:
            while True:
                async with self._lock:
                    is_busy = await self._check()
                room = min(self._slack, self.host.headroom) / BYTES_PER_SECOND
                shortest = BUSY_INTERVAL if is_busy else _IDLE_INTERVAL
                await anyio.sleep(min(max(room, shortest), LONGEST_INTERVAL))
        finally:
            self._engine.disks.remove(self)
            if self.crowds_host:
                self._engine.deleting_until = anyio.current_time() + _TIME_TO_DELETE

    async def refresh(self) -> None:
        async with self._lock:
            await self._check(at_any_change=self.full)

    async def evict(self, reason: str) -> None:
        await self._end(reason)

    @property
    def _slack(self) -> int:
        """How much the filesystem may change before this box needs measuring."""
        room = 0 if self.full or self.host.is_short else self._size - self.used
        return max(room, LEAST_CHANGE) - (self.host.changes - self.changes_seen)

    async def _check(self, *, at_any_change: bool = False) -> bool:
        """Measure the box if that is due, and act on it. Return whether it was measured."""
        await self._take_sample()
        is_due = anyio.current_time() > self._measured_at + self._engine.longest_unmeasured
        is_due |= at_any_change and self.host.changes > self.changes_seen
        if is_due or self._slack <= 0:
            before, self._activity = self._activity, await self._ask(container_disk.activity)
            # A box that has done nothing needs no walk, whatever its neighbours write.
            is_due |= before is None or before != self._activity
            self.changes_seen = self.host.changes
        if is_due:
            await self._measure()
        await self._share_the_host()
        await self.enforce()
        return is_due

    async def _share_the_host(self) -> None:
        """While the host is short, stop a box that uses much. If that fails, end the largest."""
        if self._uses_much() and not self.crowds_host:
            # Every figure must be fresh, or a bystander might look the largest.
            async with anyio.create_task_group() as measurements:
                for disk in self._engine.disks - {self}:
                    if disk._measured_at < anyio.current_time() - _IDLE_INTERVAL:
                        measurements.start_soon(disk._measure)
            await self._take_sample()
        self.crowds_host = self._uses_much()
        self.note_shortage(self.host.is_short)
        disks = self._engine.disks
        is_largest = self.crowds_host and all(self.used >= disk.used for disk in disks)
        if is_largest and must_end_a_box(disks, self.host):
            await self.evict(HOST_RAN_SHORT)

    def _uses_much(self) -> bool:
        """Whether the host is short, and this box is among those that use most."""
        if not self.host.is_short or anyio.current_time() < self._engine.deleting_until:
            return False
        return self.used >= crowding_size(self._engine.disks)

    async def _take_sample(self) -> None:
        # Under a quota, / shows only that. The engine mounts this file from its own disk.
        path = "/etc/hostname" if self._plan.has_quota else "/"
        if new := await self._ask(container_disk.sample, path):
            self.host.update(new)

    async def _measure(self) -> None:
        # The engine sees the whole layer, but only adds up lengths. The supervisor counts blocks
        # and files, in the places where most is written, and sees volumes and deleted files too.
        usage = await self._ask(
            container_disk.measure,
            layer=[self._place.workspace, self._place.home, "/tmp", "/var/tmp"],
            volumes=self._plan.volumes,
            skipped=self._plan.mounted,
        ) or container_disk.Usage(layer=0, elsewhere=0)
        with suppress(ToolError):
            self._layer_bytes = await self._measure_layer()
        self.used = max(self._layer_bytes, usage.layer) + max(usage.elsewhere, 0)
        self._measured_at = anyio.current_time()

    async def kill_busy_processes(self) -> None:
        # First, because the killed command's call may end before we hear back.
        self._place.limits.killed_for = "disk"
        if not await self._ask(container_disk.kill_busy, BUSY_WINDOW):
            self._place.limits.killed_for = None

    async def _ask(
        self, function: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Call an in-box function. Return None if the supervisor gives no answer."""
        with anyio.move_on_after(_SUPERVISOR_TIMEOUT), suppress(ToolError):
            return await self._place.link.call(function, *args, **kwargs)
        return None
