"""The processes that /proc lists: finding those that belong together, and signalling them."""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

#: For `send_signal`. The `signal` module is a slow import.
SIGHUP, SIGKILL, SIGTERM, SIGCONT, SIGSTOP = 1, 9, 15, 18, 19

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def ticks_since_boot() -> int:
    """Now, on the clock of `Entry.started`."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS_PER_SECOND)


class Entry:
    """A live process, as /proc describes it. `started` is in clock ticks since boot."""

    def __init__(self, pid: int, stat: bytes) -> None:
        fields = stat.rpartition(b") ")[2].split()
        self.pid = pid
        # A leader that has exited shows as a zombie while its other threads run on.
        self.dead = fields[0] == b"Z" and fields[17] == b"1"
        self.parent, self.session, self.started = int(fields[1]), int(fields[3]), int(fields[19])


def process_table() -> list[Entry]:
    table = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as stat:
                table.append(Entry(int(name), stat.read()))
        except (OSError, IndexError):  # it ended meanwhile
            continue
    return [entry for entry in table if not entry.dead]


def with_descendants(roots: Iterable[int], table: list[Entry]) -> list[int]:
    """Some pids and all their descendants. A parent comes before those found through it."""
    offspring: dict[int, list[int]] = {}
    for entry in table:
        offspring.setdefault(entry.parent, []).append(entry.pid)
    family = list(roots)
    for pid in family:
        family += offspring.pop(pid, [])
    return list(dict.fromkeys(family))


def started_since(
    moment: tuple[int, int], parent: int, owns_orphan: Callable[[Entry], object]
) -> list[int]:
    """A process's new children, those of the box's new orphans that it owns, and their offspring.

    Parents come first: if killed later, one that saw its child die would go on to its next step.

    Args:
        moment: `ticks_since_boot()`, and the latest pid then. A tick is long enough to hold
            earlier processes too, whose pids are lower.
    """
    table, me = process_table(), os.getpid()
    roots = [
        entry.pid
        for entry in table
        if (entry.started, entry.pid) > moment
        and entry.pid != parent
        and (entry.parent == parent or (entry.parent == me and owns_orphan(entry)))
    ]
    return with_descendants(roots, table)


def mapped_names(pids: Iterable[int]) -> set[str]:
    """The names of the files that some processes may write through memory, changing no date."""
    names = set()
    for pid in pids:
        try:
            with open(f"/proc/{pid}/maps", "rb", buffering=0) as maps:
                lines = maps.read().split(b"\n")
        except OSError:  # it has ended
            continue
        for line in lines:
            if b"w-s " in line or b"wxs " in line:
                names.add(os.fsdecode(line.rpartition(b"/")[2].replace(b"\\012", b"\n")))
    return names


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue


def as_group(leader: int, pids: Iterable[int]) -> list[int]:
    """For `send_signal`: the pids, with one entry in place of all those in the leader's group.

    Each is then signalled once, and so is a child that the group has forked since it was listed.
    """
    recipients = []
    for pid in pids:
        try:
            recipients.append(-leader if os.getpgid(pid) == leader else pid)
        except OSError:  # it has ended
            continue
    return list(dict.fromkeys(recipients))


def kill_sessions(leaders: Sequence[int]) -> None:
    """Kill Children and all that they started, but for daemons that left both tree and session."""
    table = process_table()
    members = [entry for entry in table if entry.session in leaders]
    # Signalling a group as well catches what its members fork meanwhile.
    groups = {-entry.session for entry in members}
    family = with_descendants([entry.pid for entry in members], table)
    send_signal([*groups, *family], SIGKILL)
