"""A frame transport that outlives its sockets, for sessions opened with `?linger=SECONDS`.

Both sides count the frames that they have received, and on resuming each sends again what the
other lacks. A pong proves that all before its ping has arrived, so a client needs no code to
acknowledge frames.
"""

import math
import secrets
from functools import partial

import anyio

from gateway.rpc import jsonrpc
from gateway.transport.replay import ReplayBuffer, cost
from gateway.transport.websocket import FrameTransport, WebSocket
from sandbox.concurrency.notifier import Notifier
from schemas.rpc import Notification


class ResumableLine(FrameTransport):
    """Carries a session's frames over one socket after another, losing and repeating none."""

    def __init__(self, linger: float, capacity: int) -> None:
        self.key = f"resume-{secrets.token_urlsafe(24)}"
        self.linger = linger
        #: The session runs in this scope, which expires once the client has been away too long.
        self.linger_scope = anyio.CancelScope()
        #: None while the client is away.
        self.socket: WebSocket | None = None
        self.replay = ReplayBuffer(capacity)
        self._received = 0
        self._send_lock = anyio.Lock(fast_acquire=True)
        self._change = Notifier()

    async def receive_frame(self) -> bytes:
        while True:
            socket = self.socket
            frame = await socket.receive_frame() if socket else None
            if socket is not self.socket:
                continue  # uncounted, so the client sends it again
            if frame is not None:
                self._received += 1
                return frame
            await self._change.wait()

    async def send_frame(self, frame: bytes) -> None:
        async with self._send_lock:
            while self.replay.is_full:
                await self._change.wait()
            self.replay.append(frame)
            self._change.notify()

    async def carry(self, socket: WebSocket, received: int | None) -> None:
        """Use this socket until it ends. `received` is the client's count, if it is resuming."""
        previous, self.socket = self.socket, socket
        if previous:  # it died without our noticing
            previous.connection.abort()
        self.linger_scope.deadline = math.inf
        self._confirm(socket, received or 0)
        if received is not None:
            greeting = Notification("session:resumed", {"received": self._received})
            await socket.send_frame(jsonrpc.encode(greeting))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._deliver, socket, received or 0)
            await socket.connection.wait_closed()
            tasks.cancel_scope.cancel()
        if self.socket is socket:
            self.socket = None
            self.linger_scope.deadline = anyio.current_time() + (
                self.linger if socket.dropped else 0
            )

    async def _deliver(self, socket: WebSocket, sent: int) -> None:
        bytes_since_ping = 0
        while self.socket is socket:
            if sent == self.replay.end:
                await self._change.wait()
                continue
            frame = self.replay[sent]
            await socket.send_frame(frame)
            sent += 1
            bytes_since_ping += cost(frame)
            if bytes_since_ping >= self.replay.confirm_every:
                bytes_since_ping = 0
                socket.ping(partial(self._confirm, socket, sent))

    def _confirm(self, socket: WebSocket, received: int) -> None:
        if self.socket is socket:
            self.replay.confirm(received)
            self._change.notify()
