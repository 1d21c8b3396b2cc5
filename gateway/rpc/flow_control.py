"""Flow control for one connection: calls start no faster than the client takes their results.

The socket is still read while the client is behind, so `call:cancel` arrives, and a client that
sends all of its calls before it reads doesn't deadlock. What waits, in one queue, is the start of
each call. A result's size is unknown until its call ends, so a running call reserves room for one
in a window: a 32nd of it at first, and less once calls to that tool have proved small.

A call that is answered without ever waiting takes nothing from the others, and is never counted.
"""

import logging
import math
import time
from collections import OrderedDict
from typing import TYPE_CHECKING

import anyio

from gateway.transport.websocket import FrameTransport
from sandbox.concurrency.notifier import Notifier
from schemas.config import ServerConfig
from schemas.errors import OverLimit

if TYPE_CHECKING:
    from gateway.rpc.call import Call

logger = logging.getLogger(__name__)

#: A call that runs for longer gives up its room in the window: it may be waiting for a later one.
_WINDOW_SECONDS = 0.2
#: Calls that may wait to start or to be answered. Past this, reading pauses.
_MAX_WAITING_CALLS = 10_000
#: About the memory of the task that waits to send a frame.
_FRAME_OVERHEAD = 4096


class FlowControl:
    """Decides when a connection's calls start, and counts what waits for its client."""

    def __init__(self, transport: FrameTransport, limits: ServerConfig, max_frame: int) -> None:
        #: The calls that are queued, running, or waiting for their response to be sent.
        self.calls: set[Call] = set()
        #: Those that have yet to start, in order.
        self.queue: OrderedDict[Call, None] = OrderedDict()
        self.running: set[Call] = set()
        #: Running calls' requests, and responses that wait for the rest of their batch.
        self.bytes_in_flight = 0
        #: A client that takes no frame for this long has stopped: it is slower than 1 MB/s.
        self.stall_timeout = 1 + max_frame / 1e6
        self._transport = transport
        self._limits = limits
        self._queued_bytes = self._unsent_bytes = self._reserved_bytes = 0
        #: The size of the window. Once as much is unsent, the client is behind.
        self._window_bytes = limits.max_unsent_bytes // 32
        self._first_estimate = self._window_bytes // 32
        self._window: dict[Call, tuple[float, int]] = {}  # its start and its room, oldest first
        self._estimates: dict[str, int] = {}  # by method, for as long as there is a queue
        self._last_start_or_end = self._last_sent = 0.0
        self._queue_changed = Notifier()
        self._room_freed = Notifier()

    # Starting calls

    def may_start(self, call: "Call") -> bool:
        """Whether a call that has just arrived can skip the queue."""
        if not self.calls:
            return True
        return not self.queue and not self._exceeded_limit(call) and self._delay(call) <= 0

    def enqueue(self, call: "Call") -> None:
        self.calls.add(call)
        self.queue[call] = None
        self._queued_bytes += call.size
        if call.is_urgent:
            self.move_to_front(call)
        self._queue_changed.notify()

    def move_to_front(self, call: "Call") -> None:
        if call in self.queue:
            self.queue.move_to_end(call, last=False)
            self._queue_changed.notify()

    async def wait_for_next(self) -> "Call":
        """Return the queue's first call, once it may start."""
        while True:
            call = next(iter(self.queue), None)
            delay = self._delay(call) if call else math.inf
            if call and delay <= 0:
                return call
            with anyio.move_on_after(delay):
                await self._queue_changed.wait()
            await anyio.lowlevel.checkpoint_if_cancelled()

    def dequeue(self, call: "Call") -> None:
        """Take the call that `wait_for_next` returned, and refuse it if it is over a limit."""
        del self.queue[call]
        self._queued_bytes -= call.size
        if (limit := self._exceeded_limit(call)) and not call.is_urgent:
            call.refuse(
                OverLimit(f"A socket may have {limit}. Wait for a response, or cancel a call.")
            )
        if not self.queue:  # the next burst's results may be of another size
            self._estimates.clear()
        self._room_freed.notify()

    def call_waits(self, call: "Call") -> None:
        """Start counting a call, as it or its response is about to wait for the first time."""
        self.calls.add(call)
        if call.ended:
            return
        self.running.add(call)
        self.bytes_in_flight += call.size
        self._last_start_or_end = now = time.monotonic()
        # Ordered calls run one at a time, and each waits for room when its turn comes.
        if not (call.tool and call.tool.ordered):
            room = self._estimates.get(call.method, self._first_estimate)
            self._window[call] = (now, room)
            self._reserved_bytes += room

    def call_ended(self, call: "Call") -> None:
        """Stop counting a running call, and learn from the size of its output."""
        self._leave_window(call)
        self.running.remove(call)
        self.bytes_in_flight -= call.size
        self._last_start_or_end = call.ended_at
        if self.queue:
            if not call.code:
                # It rises at once and falls slowly, so that one small result proves little.
                lowered = self._estimates.get(call.method, self._first_estimate) * 7 // 8
                size = max(lowered, call.largest_frame)
                self._estimates[call.method] = min(size, self._first_estimate)
            self._queue_changed.notify()

    def _delay(self, call: "Call") -> float:
        """Return for how many seconds a call must wait to start, unless something changes."""
        if call.is_urgent or call.ended:
            return 0
        if self._unsent_bytes >= self._window_bytes:
            return math.inf
        if self._exceeded_limit(call):  # while other calls are ending, its turn will come
            return self._last_start_or_end + _WINDOW_SECONDS - time.monotonic()
        while self._reserved_bytes >= self._window_bytes:
            oldest, (started, _) = next(iter(self._window.items()))
            if (remaining := started + _WINDOW_SECONDS - time.monotonic()) > 0:
                return remaining
            self._leave_window(oldest)
        return 0

    def _leave_window(self, call: "Call") -> None:
        if place := self._window.pop(call, None):
            self._reserved_bytes -= place[1]

    def _exceeded_limit(self, call: "Call") -> str | None:
        limits = self._limits
        if len(self.running) >= limits.max_calls_in_flight:
            return f"{limits.max_calls_in_flight} calls in flight (server.max_calls_in_flight)"
        if self.bytes_in_flight and self.bytes_in_flight + call.size > limits.max_bytes_in_flight:
            return f"{limits.max_bytes_in_flight} bytes in flight (server.max_bytes_in_flight)"
        return None

    # Reading

    async def wait_to_read(self) -> None:
        """Wait while too much is queued for another frame to be read."""
        while len(self.calls) - len(self.running) >= _MAX_WAITING_CALLS or (
            self._queued_bytes
            and self._queued_bytes + self.bytes_in_flight > self._limits.max_bytes_in_flight
        ):
            await self._room_freed.wait()

    def call_answered(self, call: "Call") -> None:
        self.calls.remove(call)
        self._room_freed.notify()

    # Sending

    async def wait_for_room(self) -> None:
        """Wait while the client is behind."""
        while self._unsent_bytes >= self._window_bytes:
            await self._room_freed.wait()

    async def send(self, frame: bytes, timeout: float | None = None) -> None:
        """Send a frame, waiting while the client is slow.

        Raises OverLimit if the client takes no frame at all for `timeout` seconds. By default that
        applies only to a large frame past `max_unsent_bytes`, and any other waits for ever.
        """
        size = len(frame) + _FRAME_OVERHEAD
        if not self._unsent_bytes:
            self._last_sent = time.monotonic()
        elif self._unsent_bytes >= self._limits.max_unsent_bytes and len(frame) > _FRAME_OVERHEAD:
            timeout = timeout or self.stall_timeout
        self._unsent_bytes += size
        try:
            if timeout is None:
                await self._transport.send_frame(frame)
            else:
                await self._send_unless_stalled(frame, timeout)
            self._last_sent = time.monotonic()
        finally:
            self._unsent_bytes -= size
            if self._unsent_bytes < self._window_bytes <= self._unsent_bytes + size:
                self._room_freed.notify()
                self._queue_changed.notify()

    async def _send_unless_stalled(self, frame: bytes, timeout: float) -> None:
        while True:
            last_sent = self._last_sent
            remaining = last_sent + timeout - time.monotonic()
            # One more try after the deadline, in case it was the gateway that was busy.
            with anyio.move_on_after(max(remaining, 0.1)):
                return await self._transport.send_frame(frame)
            if remaining <= 0 and last_sent == self._last_sent:
                logger.info("Dropped %d bytes of output, as the client reads nothing", len(frame))
                raise OverLimit(
                    "The call ran, but its output was dropped: this socket read nothing for "
                    f"{timeout:.0f} s (see server.max_unsent_bytes)."
                )
