"""Measuring a container's disk and killing its writers, from inside it."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from sandbox.boxes.disk.in_box import usage
from sandbox.in_box import Record, loop, proctable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.in_box import Channel

_ENTRIES_PER_TURN = 500


class Usage(Record):
    """The bytes that a container has added to its writable layer, and outside it."""

    layer: int
    elsewhere: int


async def sample(channel: Channel, path: str) -> usage.Sample:
    return usage.sample(path)


async def activity(channel: Channel) -> int:
    """A number that changes when the box's processes do any work to speak of."""
    with open("/proc/self/stat", "rb") as file:
        own_times = file.read().rpartition(b") ")[2].split()[11:15]
    return hash((*own_times, *_activity().items()))


async def measure(
    channel: Channel, layer: list[str], volumes: list[str], skipped: list[str]
) -> Usage:
    """The bytes that the box has put in some directories of its layer, and outside the layer.

    Args:
        skipped: Mounts of the host's directories.
    """
    start = _start_time()  # all that is older came with the image
    seen: set[tuple[int, int]] = set()

    async def added_to(directories: list[str]) -> int:
        total, pending = 0, [path for path in directories if path not in skipped]
        while pending:
            with suppress(OSError), os.scandir(pending.pop()) as entries:
                for count, entry in enumerate(entries):
                    if count % _ENTRIES_PER_TURN == 0:
                        await loop.wait(timeout=0)
                    if entry.path in skipped or entry.path in volumes:
                        continue
                    with suppress(OSError):
                        file = entry.stat(follow_symlinks=False)
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(entry.path)
                        if file.st_ctime > start and (file.st_dev, file.st_ino) not in seen:
                            total += max(file.st_blocks * 512, usage.FILE_BYTES)
                        if file.st_nlink > 1:
                            seen.add((file.st_dev, file.st_ino))
        return total

    devices = {os.stat(path).st_dev for path in ("/", *layer, *volumes) if os.path.exists(path)}
    return Usage(
        layer=await added_to([path for path in layer if path not in volumes]),
        elsewhere=await added_to(volumes) + usage.in_deleted_files(_pids(), devices),
    )


async def kill_busy(channel: Channel, window: float) -> bool:
    """Kill the processes that run within `window` seconds. Return whether there were any."""
    before = _activity()
    await loop.wait(timeout=window)
    busy = [pid for pid, counters in _activity().items() if counters != before.get(pid)]
    proctable.send_signal(busy, signal.SIGKILL)
    return bool(busy)


def _start_time() -> float:
    with open("/proc/self/stat", "rb") as stat:
        age = proctable.ticks_since_boot() - proctable.Entry(os.getpid(), stat.read()).started
    return time.time() - age / os.sysconf("SC_CLK_TCK")


def _pids() -> set[int]:
    return {entry.pid for entry in proctable.process_table()}


def _activity() -> dict[int, bytes]:
    return usage.activity(_pids() - {os.getpid()})
