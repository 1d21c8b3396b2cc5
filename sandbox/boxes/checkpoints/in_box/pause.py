"""Stopping all of a box's programs for a moment, so that its files can be read at one instant.

The supervisor does it, with signals. So it works on every provider, and the programs go on when
the call ends, however it ends.
"""

from __future__ import annotations

import os
import time

from sandbox.in_box import Channel, TimedOut, wait
from sandbox.in_box.proctable import mapped_names, process_table, send_signal, with_descendants
from sandbox.in_box.users import AsRoot

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

#: Seconds for programs to finish the system calls that they are in.
_TIMEOUT = 30
#: Waits shorter than this many seconds block, as the supervisor's loop counts in milliseconds.
_SHORT = 0.001


class Pause:
    """The programs that `stop` has stopped. Leaving the `with` block lets them go on.

    Parents stop first and go on last. Otherwise a shell would see its job stop, and give up on it.
    """

    def __init__(self) -> None:
        self._stopped: dict[int, None] = {}
        self._all: list[int] = []

    def __enter__(self) -> Pause:
        return self

    def __exit__(self, *_: object) -> None:
        with AsRoot():
            send_signal(reversed(self._stopped), signal.SIGCONT)

    async def stop(self) -> None:
        give_up, delay = time.monotonic() + _TIMEOUT, _SHORT / 16
        while running := self._running():
            topmost = [pid for pid, parent in running.items() if parent not in running]
            if time.monotonic() > give_up:
                raise TimedOut(f"Process {topmost[0]} could not be paused in {_TIMEOUT} s.")
            if not self._stopped.keys() >= set(topmost):
                delay = _SHORT / 16
            self._stopped.update(dict.fromkeys(topmost))
            with AsRoot():
                send_signal(topmost, signal.SIGSTOP)
            if delay < _SHORT:
                time.sleep(delay)
            else:
                await wait(timeout=delay)
            delay = min(delay * 2, 0.05)

    def has_held(self) -> bool:
        """Whether all are still stopped. The disk's guard, for one, also sends SIGCONT."""
        return not self._running()

    def mapped_names(self) -> list[str]:
        """The names of the files that programs may write through memory."""
        with AsRoot():
            return list(mapped_names(self._all))

    def _running(self) -> dict[int, int]:
        """The programs with a thread that isn't stopped, and their parents."""
        table = process_table()
        parents = {entry.pid: entry.parent for entry in table}
        self._all = with_descendants([os.getpid()], table)[1:]
        return {pid: parents[pid] for pid in self._all if _runs(pid)}


def _runs(pid: int) -> bool:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return False
    stats = (_read(f"/proc/{pid}/task/{thread}/stat") for thread in threads)
    return any(stat.rpartition(b") ")[2][:1] not in b"TtZX" for stat in stats)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:  # it has ended
        return b""


async def pause(channel: Channel) -> bool:
    """Tell the mapped names once all is stopped. At the gateway's EOF, return `has_held()`."""
    with Pause() as paused:
        await paused.stop()
        await channel.tell([os.fsencode(name) for name in paused.mapped_names()])
        await channel.receive()
        return paused.has_held()
