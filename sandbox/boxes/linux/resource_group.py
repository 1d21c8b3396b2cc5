"""The processes on this host that share one set of limits: a box's, or a browser's."""

import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from sandbox.boxes.limits import LimitName, Limits
from sandbox.boxes.linux.cgroups import CgroupTree, members_below, memory_in_use
from sandbox.in_box.proctable import process_table, send_signal, with_descendants

_JOIN = 'while [ "$1" != -- ]; do echo 0 > "$1" || exit; shift; done; shift; exec "$@"'


class ResourceGroup:
    """Some processes, known by their cgroups or else by their ancestors. Plain methods block.

    Args:
        cgroups: The group's directories in each hierarchy, the last being the one to join.
    """

    def __init__(self, cgroups: Mapping[CgroupTree, Sequence[Path]], limits: Limits) -> None:
        self.limits = limits
        #: The files in which a process of one thread writes 0, to join the group.
        self.join_files = [str(tree.join_file(paths[-1])) for tree, paths in cgroups.items()]
        #: What to put before a command, to start it in the group.
        self.prefix = joining(self.join_files)
        self._cgroups = cgroups
        self._roots: set[int] = set()

    def track(self, pid: int) -> None:
        """Name a process that belongs to the group, as all its descendants do."""
        self._roots.add(pid)

    def pids(self) -> list[int]:
        return self.pids_of([self])[self]

    @staticmethod
    def pids_of(groups: Iterable["ResourceGroup"]) -> dict["ResourceGroup", list[int]]:
        """List the processes of several groups, reading the host's process table at most once."""
        found, table = {}, None
        for group in groups:
            if paths := next(iter(group._cgroups.values()), None):
                found[group] = members_below(paths[0])
            else:
                table = table or process_table()
                found[group] = with_descendants(list(group._roots), table)
        return found

    def memory_bytes(self, pids: Iterable[int]) -> int:
        """The memory that it holds, caches aside."""
        for tree, paths in self._cgroups.items():
            if "memory" in tree.controllers:
                with suppress(OSError):  # it has just ended
                    return memory_in_use(paths[0])
        return sum(map(process_memory, pids))

    def is_expendable(self, pid: int) -> bool:
        """Whether the group outlives this process. A box ends with its supervisor or its parent."""
        try:
            status, ours = _status(pid), _status(os.getpid())
        except OSError:
            return False
        is_first_in_box = status[b"NSpid:"][len(ours[b"NSpid:"]) :] == [b"1"]
        return not is_first_in_box and status[b"Name:"] not in ([b"bwrap"], [b"towline-monitor"])

    def kill(self, pids: Iterable[int], limit: LimitName) -> None:
        """Kill some of its processes, and have its next failing call name the limit."""
        self.limits.killed_for = limit
        send_signal(pids, signal.SIGKILL)

    def evict(self, reason: str) -> None:
        """Kill all of its processes. Its calls then fail with this reason."""
        self.limits.eviction = reason
        send_signal(self.pids(), signal.SIGKILL)


def joining(join_files: Sequence[Path | str]) -> list[str]:
    """A prefix by which a child joins cgroups itself: before it can fork, with nobody waiting."""
    return ["/bin/sh", "-c", _JOIN, "sh", *map(str, join_files), "--"] if join_files else []


def process_memory(pid: int) -> int:
    """The bytes that a process holds. What it shares with others is split among them."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        try:
            return int(process.memory_full_info().pss)
        except psutil.AccessDenied:
            return int(process.memory_info().rss)
    return 0


def _status(pid: int) -> dict[bytes, list[bytes]]:
    lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
    return {name: values for name, *values in map(bytes.split, filter(None, lines))}
