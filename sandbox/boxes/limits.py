"""The limits that hold in one box, and telling which of them it has met."""

import errno
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Protocol

from sandbox.boxes.link import Link
from sandbox.boxes.supervisor import gauges
from schemas.errors import ToolError

LimitName = Literal["memory", "processes", "disk"]

#: How many files a tmpfs may hold for each MB of the box's memory. Linux allows a machine as many.
FILES_PER_MB = 128

# What programs say when the kernel refuses them. An rlimit leaves no other trace, and nor does a
# full disk once the program has cleaned up after itself.
_COMPLAINTS: dict[LimitName, tuple[str, ...]] = {
    "memory": ("MemoryError", "annot allocate", "ut of memory", "bad_alloc", "allocation failed"),
    "processes": ("Resource temporarily unavailable", "Cannot fork", "can't start new thread"),
    "disk": ("o space left on device", "quota exceeded", "size limit exceeded", "ile too large"),
}


def tmpfs_mb(*, disk_mb: int, memory_mb: int) -> int:
    """The size of a disk in memory. No kill frees its files, so they leave half for processes."""
    return min(disk_mb, memory_mb // 2)


class CheckedDisk(Protocol):
    """A box's disk whose size is kept by periodic checks rather than by the kernel."""

    #: Its bytes, as of the last check.
    used: int
    #: Whether writes are refused, as of the last check.
    full: bool
    #: Whether that is because the host's disk is short, and this box uses most of it.
    crowds_host: bool

    #: The way to the box's supervisor, once it has started.
    link: Link | None

    async def refresh(self) -> None:
        """Bring `full` up to date."""

    async def resize(self, size: int) -> None:
        """Keep it to this many bytes from now on."""

    async def before_call(self) -> None:
        """Let the next call to a full box make room and then use it."""


@dataclass(kw_only=True)
class Limits:
    """What a provider enforces in one place. What it leaves out is never named."""

    memory_mb: int | None = None
    processes: int | None = None
    disk_mb: int | None = None
    #: How many files, directories and links the disk holds.
    files: int | None = None
    #: Whether the box sees its own cgroup at /sys/fs/cgroup, as a container does.
    own_cgroup: bool = False
    #: Or else, the directories of its cgroups on the gateway's host.
    cgroups: Sequence[str] = ()
    checked_disk: CheckedDisk | None = None
    #: Why the gateway ended the box, if it did so for a limit.
    eviction: str | None = None
    #: The limit for which the gateway itself last killed a process, until that is reported.
    killed_for: LimitName | None = None
    _reported: dict[str, int] = field(default_factory=dict, init=False)

    def hits(self) -> dict[str, int]:
        """How often the cgroups on the gateway's host have killed or refused, by limit."""
        return gauges.count_hits(self.cgroups)

    async def reached(self, link: Link, output: str) -> LimitName | None:
        """Name a limit that was met since the last call. Where the kernel counts, it decides.

        Args:
            link: The way to the box's supervisor.
            output: What the work said of its failure.
        """
        sizes: dict[LimitName, int | None] = {
            "memory": self.memory_mb,
            "processes": self.processes,
            "disk": self.disk_mb,
        }
        if not any(sizes.values()):
            return None
        if self.killed_for:
            name, self.killed_for = self.killed_for, None
            return name
        reading = gauges.Reading(hits={}, disk_is_full=False)
        with suppress(ToolError):
            reading = await link.call(gauges.read, cgroup=self.own_cgroup)
        if self.checked_disk:
            await self.checked_disk.refresh()
            reading.disk_is_full |= self.checked_disk.full
        hits = reading.hits | self.hits()
        before, self._reported = self._reported, hits

        def was_met(name: LimitName) -> bool:
            if name in hits:
                return hits[name] > before.get(name, 0)
            complained = any(words in output for words in _COMPLAINTS[name])
            return complained or (name == "disk" and reading.disk_is_full)

        return next((name for name, size in sizes.items() if size and was_met(name)), None)

    def explain(self, error_number: int | None) -> str | None:
        """Say which limit made the kernel refuse the supervisor, and what to do, if one did."""
        if error_number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and self.disk_mb:
            if self.checked_disk and self.checked_disk.crowds_host:
                return (
                    "The host's disk is down to its reserve (storage.reserve_mb), and this box "
                    "is among those that use most. Delete some files."
                )
            limit = f"{self.disk_mb} MB (box.limits.disk_mb)"
            if self.files:
                limit += f" or {self.files:,} files"
            return f"The box's disk is full: its limit is {limit}. Delete some files."
        if error_number == errno.EAGAIN and self.processes:
            # Mark this hit as reported, so that no later call is blamed for it.
            self._reported["processes"] = self.hits().get("processes", 0)
            return (
                f"The box is at its limit of {self.processes} processes and threads "
                "(box.limits.processes). Stop some, or call session:reset."
            )
        if error_number == errno.ENOMEM and self.memory_mb:
            return f"The box is at its memory limit of {self.memory_mb} MB (box.limits.memory_mb)."
        return None
