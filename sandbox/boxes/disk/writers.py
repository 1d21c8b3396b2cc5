"""The processes of a local box as writers: counting their bytes, and pausing or killing them."""

import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import anyio
import psutil

from sandbox.boxes.disk.enforcement import BUSY_INTERVAL, BUSY_WINDOW, TOLERANCE
from sandbox.boxes.disk.in_box.usage import activity
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.in_box.proctable import send_signal

_SECONDS_TO_STOP = 0.05


class Writers:
    """One box's processes. Plain methods block."""

    def __init__(self, group: ResourceGroup) -> None:
        self._group = group
        #: The bytes that each had written when the box's last measurement began.
        self.counts: dict[int, int] = {}
        #: Those that we have paused, parents first, and whether each is itself a fast writer.
        self._paused: dict[int, bool] = {}
        self._pausing = anyio.Lock(fast_acquire=True)

    async def pause_fast(self, room: int) -> None:
        """Until cancelled, pause the processes that may have written more than there was room for.

        A walk of many files takes seconds, in which one program could write gigabytes.
        """
        earlier = self.counts
        async with self._pausing:
            try:
                while True:
                    await anyio.sleep(BUSY_INTERVAL)
                    await anyio.to_thread.run_sync(self._pause, earlier, room)
            finally:
                paused, self._paused = self._paused, {}
                send_signal(reversed(paused), signal.SIGCONT)

    def kill_busy(self) -> None:
        before = activity(self._group.pids())
        time.sleep(BUSY_WINDOW)
        after = activity(self._group.pids())
        # A writer that we have paused doesn't look busy, and a parent that we just paused does.
        busy = [pid for pid in after if self._paused.get(pid, after[pid] != before.get(pid))]
        if victims := list(filter(self._group.is_expendable, busy)):
            self._group.kill(victims, "disk")

    def _pause(self, earlier: dict[int, int], room: int) -> None:
        writes = bytes_written(self._group.pids(), since=earlier)
        if sum(writes.values()) <= room:
            return
        for pid in writes:
            if writes[pid] > TOLERANCE and _is_running(pid) and self._group.is_expendable(pid):
                # Parents first: a shell that saw its job stop would go on without it.
                for parent in reversed(self._ancestors(pid)):
                    if parent in writes and _is_running(parent):
                        self._paused.setdefault(parent, False)
                        _stop_and_wait(parent)
                self._paused[pid] = True
                send_signal([pid], signal.SIGSTOP)

    def _ancestors(self, pid: int) -> list[int]:
        """A process's parent, grandparent and so on, up to the box's supervisor."""
        with suppress(psutil.Error):
            parents = (parent.pid for parent in psutil.Process(pid).parents())
            return list(takewhile(self._group.is_expendable, parents))
        return []


def bytes_written(pids: Iterable[int], since: dict[int, int] | None = None) -> dict[int, int]:
    """For each process, what it and its ended children have written to files on disks.

    What they deleted before it reached the disk is taken off.

    Args:
        since: An earlier result, to count from.
    """
    written = {}
    for pid in pids:
        with suppress(OSError):
            counts = dict(map(str.split, Path(f"/proc/{pid}/io").read_text().splitlines()))
            total = int(counts["write_bytes:"]) - int(counts["cancelled_write_bytes:"])
            written[pid] = total if since is None else max(total - since.get(pid, 0), 0)
    return written


def _stop_and_wait(pid: int) -> None:
    send_signal([pid], signal.SIGSTOP)
    give_up = time.monotonic() + _SECONDS_TO_STOP
    while _is_running(pid) and time.monotonic() < give_up:
        time.sleep(0.001)


def _is_running(pid: int) -> bool:
    """Whether a process exists and has not been stopped by a signal."""
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_STOPPED
    return False
