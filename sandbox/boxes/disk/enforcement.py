"""Stopping a box whose disk a check has found full, wherever that box runs.

It is stopped in steps, each only if it grew in spite of the last:
its processes get a small RLIMIT_FSIZE; the busy ones are killed; the box is ended.
"""

from abc import ABC, abstractmethod
from contextlib import suppress

import anyio

from sandbox.boxes.link import Link
from schemas.errors import ToolError

_MB = 1024 * 1024
#: What a file counts for at least. So a box holds 256 files for each MB.
FILE_BYTES = 4096
#: About the most that programs write in a second. Checks come often enough to keep ahead of it.
BYTES_PER_SECOND = 4096 * _MB
#: The least change in the filesystem that has a box measured again.
LEAST_CHANGE = _MB // 4
#: What may be written between two checks: a full box is given this much doubt.
GRACE_BYTES = 256 * _MB
#: A box under this size is no cause of a shortage, and stopping it is no cure.
SMALL_BOX = 8 * _MB
#: Seconds over which a process must have run to count as busy.
BUSY_WINDOW = 0.05
#: Seconds for the files of an ended box to be deleted.
TIME_TO_DELETE = 2.0
#: What a full box may add, in files too small to be refused, before its busy processes are killed.
_TOLERANCE = 4 * _MB
#: The RLIMIT_FSIZE of a full box. A shell's commands and state are files too, and must still fit.
_LARGEST_FILE_WHEN_FULL = 64 * 1024
#: Seconds to wait for a supervisor to restrict writes. One that doesn't meets the next step.
_SUPERVISOR_TIMEOUT = 0.5
HOST_RAN_SHORT = "the host's disk ran short (storage.reserve_mb), and it used most"


class SteppedDisk(ABC):
    """A `CheckedDisk`. A subclass measures `used`, then calls `enforce`.

    Args:
        size: The bytes that the box may use.
        largest_file: Its RLIMIT_FSIZE while it has room.
        has_quota: Whether the kernel keeps it to its size.
    """

    def __init__(self, *, size: int, largest_file: int, has_quota: bool) -> None:
        self.link: Link | None = None
        self.used = 0
        self.full = self.crowds_host = False
        self._size, self._largest_file, self._has_quota = size, largest_file, has_quota
        self._used_when_stopped = 0
        #: Whether it is full, but may write again until it is next seen to grow.
        self._on_probation = False

    async def before_call(self) -> None:
        # `rm -r build && make` would start to write before any check could see the room it made.
        await self.refresh()
        if self.full and not self._on_probation and self.used < self._size + GRACE_BYTES:
            self._on_probation = True
            await self._restrict_writes(self._largest_file)

    async def enforce(self) -> None:
        """Stop or release the box's processes, according to `used` and `crowds_host`."""
        size, was_full = self._size, self.full
        self.full = self.crowds_host or (self.used >= size and not self._has_quota)
        growth = self.used - self._used_when_stopped
        if not self.full:
            if was_full:
                await self._restrict_writes(self._largest_file)
        elif not was_full or (self._on_probation and growth > 0):
            self._used_when_stopped, self._on_probation = self.used, False
            await self._restrict_writes(_LARGEST_FILE_WHEN_FULL)
        elif growth > _TOLERANCE:
            self._used_when_stopped = self.used
            if self.used > 2 * size + 4 * GRACE_BYTES:
                await self.evict(f"it kept writing, far past {size // _MB} MB (box.limits.disk_mb)")
            else:
                await self._kill_busy_processes()
        else:
            self._used_when_stopped = min(self._used_when_stopped, self.used)

    @abstractmethod
    async def refresh(self) -> None:
        """Bring `full` up to date."""

    @abstractmethod
    async def evict(self, reason: str) -> None:
        """End the box. Its calls then fail with this reason."""

    @abstractmethod
    async def _kill_busy_processes(self) -> None:
        """Kill those that are running, and have the next failing call name the disk."""

    async def _restrict_writes(self, largest_file: int) -> None:
        """The supervisor does it, as root may lack the capability to limit another's process."""
        arguments = {"full": self.full, "largest_file": largest_file}
        with anyio.move_on_after(_SUPERVISOR_TIMEOUT), suppress(ToolError):
            if self.link:
                # The channel is left open if the wait is cut short, so that the work is still done.
                await self.link.open("gauges.restrict_writes", arguments).result(type(None))
