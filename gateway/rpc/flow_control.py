"""Flow control for one connection: calls start no faster than the client takes their results.

The socket is still read while the client is behind, so `call:cancel` arrives, and a client that
sends all of its calls before it reads doesn't deadlock. What waits is the start of each call.
"""

import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

from gateway.transport.websocket import FrameTransport
from sandbox.concurrency.notifier import Notifier

#: A result's size is unknown until its call ends, so only this many calls start together.
START_WINDOW = 32
#: A call that runs for longer gives up its place in the window: it may be waiting for a later one.
WINDOW_SECONDS = 0.2
#: Calls wait once this fraction of `server.max_unsent_bytes` is unsent.
_PAUSE_FRACTION = 1 / 32
#: Refusals that may wait to be sent, about 25,000 of them. Past this, reading pauses.
_MAX_POSTED_BYTES = 4 * 1024 * 1024


class FlowControl:
    def __init__(self, line: FrameTransport, max_unsent_bytes: int, tasks: TaskGroup) -> None:
        self.line = line
        self.max_unsent_bytes = max_unsent_bytes
        #: Responses that wait for the rest of their batch. Pausing for them would deadlock.
        self.batched_bytes = 0
        self._tasks = tasks
        self._unsent_bytes = 0
        self._pause_bytes = int(max_unsent_bytes * _PAUSE_FRACTION)
        self._window: dict[object, float] = {}  # each call in it and when it began, oldest first
        self._queue = anyio.Lock(fast_acquire=True)  # first come, first served
        self._queued = 0
        self._posted: deque[bytes] = deque()
        self._posted_bytes = 0
        self._change = Notifier()

    @property
    def is_full(self) -> bool:
        """Whether nothing large may be added to what waits for the client."""
        return self._unsent_bytes + self.batched_bytes >= self.max_unsent_bytes

    async def send(self, frame: bytes) -> None:
        """Send a frame, and count it for as long as it waits for the client."""
        size = len(frame)
        self._unsent_bytes += size
        try:
            await self.line.send_frame(frame)
        finally:
            self._unsent_bytes -= size
            if self._unsent_bytes + size >= self._pause_bytes:
                self._change.notify()

    async def post(self, frame: bytes) -> None:
        """Send a frame without waiting for the client, unless too many are waiting already."""
        self._posted.append(frame)
        self._posted_bytes += len(frame)
        if len(self._posted) == 1:
            self._tasks.start_soon(self._send_posted, name="refusals")
            await anyio.lowlevel.checkpoint()
        while self._posted_bytes > _MAX_POSTED_BYTES:
            await self._change.wait()

    async def wait_for_room(self) -> None:
        """Wait while the client is behind."""
        while self._unsent_bytes >= self._pause_bytes:
            await self._change.wait()

    def try_start(self, call: object, now: float) -> bool:
        """Give a call a place in the window, if it needn't wait for one."""
        window = self._window
        if self._queued or len(window) >= START_WINDOW or self._unsent_bytes >= self._pause_bytes:
            return False
        window[call] = now
        return True

    @asynccontextmanager
    async def turn_to_start(self, call: object) -> AsyncIterator[None]:
        """Wait for a place in the window. Later calls wait until the block has ended."""
        self._queued += 1
        try:
            async with self._queue:
                await self._wait_for_place()
                self._window[call] = time.monotonic()
                yield
        finally:
            self._queued -= 1
            self._change.notify()

    def release(self, call: object) -> None:
        """Take a call out of the window, if it is still there."""
        self._window.pop(call, None)
        if self._queued:
            self._change.notify()

    async def let_queue_advance(self, needed: Callable[[], object]) -> None:
        """Wait while `needed()` and calls are yet to start, unless they wait for the client."""
        while self._queued and self._unsent_bytes < self._pause_bytes and needed():
            await self._change.wait()

    async def _wait_for_place(self) -> None:
        while True:
            if self._unsent_bytes >= self._pause_bytes:
                self._change.notify()  # `let_queue_advance` must not wait for the client
                await self.wait_for_room()
            if len(self._window) < START_WINDOW:
                return
            oldest, began = next(iter(self._window.items()))
            if (remaining := began + WINDOW_SECONDS - time.monotonic()) <= 0:
                del self._window[oldest]
            else:
                with anyio.move_on_after(remaining):
                    await self._change.wait()

    async def _send_posted(self) -> None:
        while self._posted:
            await self.line.send_frame(self._posted[0])
            self._posted_bytes -= len(self._posted.popleft())
            self._change.notify()
