"""Copies of a session's traffic, for sockets that follow it. A watcher never holds it up."""

from collections import deque

from msgspec import Raw

from gateway.transport.handshake import DEFAULT_MAX_FRAME
from gateway.transport.websocket import FrameTransport
from sandbox.concurrency.notifier import Notifier
from sandbox.context import Emit

#: What may wait for a slow watcher. Later frames are dropped, and it is told how many.
BACKLOG_BYTES = 4 * 1024 * 1024
_LARGEST_COPY = DEFAULT_MAX_FRAME - 8192  # leaves room for the event around it
_FRAME_COST = 256


class Watcher:
    def __init__(self, line: FrameTransport) -> None:
        self.line = line
        self._backlog: deque[tuple[str, dict[str, object], int]] = deque()
        self._backlog_bytes = 0
        self._missed = 0
        self._change = Notifier()

    def show(self, kind: str, call: int, method: str, frame: bytes, caller: FrameTransport) -> None:
        if self._backlog_bytes >= BACKLOG_BYTES:
            self._missed += 1
            return
        self._own_up()
        copy: dict[str, object] = {"call": call, "method": method, "own": caller is self.line}
        if len(frame) > _LARGEST_COPY:
            self._add(kind, copy | {"omitted": len(frame)}, 0)
        else:
            self._add(kind, copy | {"frame": Raw(frame)}, len(frame))

    async def relay(self, emit: Emit) -> None:
        """Send what is shown, until cancelled."""
        while True:
            if not self._backlog:
                self._own_up()
            while not self._backlog:
                await self._change.wait()
            kind, data, size = self._backlog.popleft()
            self._backlog_bytes -= size
            await emit(kind, data)

    def _own_up(self) -> None:
        if self._missed:
            self._add("gap", {"missed": self._missed}, 0)
            self._missed = 0

    def _add(self, kind: str, data: dict[str, object], size: int) -> None:
        self._backlog.append((kind, data, size + _FRAME_COST))
        self._backlog_bytes += size + _FRAME_COST
        self._change.notify()
