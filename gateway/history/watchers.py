"""Copies of a session's traffic, for sockets that follow it. A watcher never holds it up."""

from collections import deque
from collections.abc import Iterable
from typing import Literal

from msgspec import Raw

from gateway.history.record import Record, abridge_frame
from sandbox.concurrency.notifier import Notifier
from sandbox.context import Emit

Kind = Literal["request", "event", "response"]
#: A frame, with its cursor, its kind and its call.
Step = tuple[int, Kind, Record, bytes]

#: What may wait for a slow watcher. Later frames are dropped, and it is told how many.
BACKLOG_BYTES = 4 * 1024 * 1024
#: Room for the event around a copy.
_WRAPPING_BYTES = 8192
_FRAME_COST = 256


class Watcher:
    """One `session:watch` call, and the frames that wait for it.

    Args:
        guest: Its socket's `Caller.guest`.
        epoch: The time since 1970 at which the monotonic clock read 0.
    """

    def __init__(self, guest: int, epoch: float) -> None:
        self.guest = guest
        #: The first call that it may see. Earlier ones, still ending, were another session's.
        self.first_call = 1
        self._epoch = epoch
        #: Steps, or how many were missed, each with what it counts towards the backlog.
        self._backlog: deque[tuple[Step | int, int]] = deque()
        self._backlog_bytes = 0
        self._missed = 0
        self._change = Notifier()

    def start_with(self, steps: Iterable[Step]) -> None:
        """Queue what the history holds. That has a limit of its own, so none of it is dropped."""
        self._report_gap()
        self._backlog.extend((step, 0) for step in steps)

    def add(self, step: Step) -> None:
        if self._backlog_bytes >= BACKLOG_BYTES:
            self.note_missed(1)
            return
        self._report_gap()
        size = len(step[3]) + _FRAME_COST
        self._backlog.append((step, size))
        self._backlog_bytes += size
        self._change.notify()

    def note_missed(self, frames: int) -> None:
        self._missed += max(frames, 0)

    async def relay(self, emit: Emit) -> None:
        """Send what is shown, until cancelled."""
        while True:
            if not self._backlog:
                self._report_gap()
            while not self._backlog:
                await self._change.wait()
            step, size = self._backlog.popleft()
            self._backlog_bytes -= size
            if isinstance(step, int):
                await emit("gap", {"missed": step})
            else:
                await emit(step[1], self._describe(step, emit.max_frame - _WRAPPING_BYTES))

    def _describe(self, step: Step, room: int) -> dict[str, object]:
        cursor, kind, record, frame = step
        data: dict[str, object] = {
            "call": record.number,
            "method": record.method,
            "own": record.guest == self.guest,
            "guest": bool(record.guest),
            "cursor": cursor,
            "started": round(self._epoch + record.began_at, 6),
        }
        if kind == "response":
            data["seconds"] = record.seconds
        if len(frame) > room:
            return data | {"omitted": len(frame), "abridged": Raw(abridge_frame(frame))}
        return data | {"frame": Raw(frame)}

    def _report_gap(self) -> None:
        if self._missed:
            self._backlog.append((self._missed, 0))
            self._missed = 0
