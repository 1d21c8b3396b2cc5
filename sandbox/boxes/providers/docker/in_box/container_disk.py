"""Measuring a container's disk and killing its writers, from inside it."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from sandbox.in_box import Record, loop, proctable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.in_box import Channel

_ENTRIES_PER_TURN = 500


class Sample(Record):
    """A filesystem's size and room, in bytes and in files."""

    size: int
    free: int
    files: int
    free_files: int


class Usage(Record):
    """The bytes that a container has added to its writable layer, and outside it."""

    layer: int
    elsewhere: int


async def sample(channel: Channel, path: str) -> Sample:
    """How full the filesystem that holds `path` is."""
    stats = os.statvfs(path)
    return Sample(
        size=stats.f_blocks * stats.f_frsize,
        free=stats.f_bavail * stats.f_frsize,
        files=stats.f_files,
        free_files=stats.f_favail,
    )


async def activity(channel: Channel) -> int:
    """A number that changes when the box's processes do any work to speak of."""
    with open("/proc/self/stat", "rb") as file:
        own_times = file.read().rpartition(b") ")[2].split()[11:15]
    return hash((*own_times, *_activity().items()))


async def measure(
    channel: Channel, layer: list[str], volumes: list[str], skipped: list[str], file_bytes: int
) -> Usage:
    """The bytes that the box has put in some directories of its layer, and outside the layer.

    Args:
        skipped: Mounts of the host's directories.
        file_bytes: What a file counts for at least.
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
                            total += max(file.st_blocks * 512, file_bytes)
                        if file.st_nlink > 1:
                            seen.add((file.st_dev, file.st_ino))
        return total

    return Usage(
        layer=await added_to([path for path in layer if path not in volumes]),
        elsewhere=await added_to(volumes) + _deleted_but_open([*layer, *volumes]),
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


def _activity() -> dict[int, bytes]:
    """For each other process, counters that change whenever it or a child of it runs."""
    counters = {}
    for pid in {entry.pid for entry in proctable.process_table()} - {os.getpid()}:
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
            faults_and_times = b" ".join(stat.read().rpartition(b") ")[2].split()[7:15])
            with open(f"/proc/{pid}/status", "rb") as status:
                counters[pid] = faults_and_times + status.read().partition(b"ctxt_switches")[2]
    return counters


def _deleted_but_open(directories: list[str]) -> int:
    """The bytes in files that have no name, which neither a walk nor the engine can find."""
    devices = {os.stat(path).st_dev for path in ("/", *directories) if os.path.exists(path)}
    sizes = {}
    for process in proctable.process_table():
        with suppress(OSError), os.scandir(f"/proc/{process.pid}/fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    file = descriptor.stat()
                    if file.st_dev in devices and file.st_nlink == 0:
                        sizes[file.st_dev, file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())
