"""A line that outlives its sockets, for sessions opened with `?linger=SECONDS`.

Both sides count the frames that they have received, and on resuming each sends again what the
other lacks. A pong proves that all before its ping has arrived, so a client needs no code to
acknowledge frames.
"""

import asyncio
import math
import secrets
from collections import deque
from contextlib import suppress

import anyio
from websockets import ConnectionClosed

from gateway.rpc import jsonrpc
from gateway.transport.websocket import WebSocket
from sandbox.concurrency.notifier import Notifier
from schemas.rpc import Notification


def _cost(frame: bytes) -> int:
    return len(frame) + 64  # what Python needs to keep it


class ResumableLine:
    def __init__(self, linger: float, capacity: int) -> None:
        self.key = f"resume-{secrets.token_urlsafe(24)}"
        self.linger = linger
        #: Around the whole conversation. It expires once the client has been away too long.
        self.linger_scope = anyio.CancelScope()
        self.socket: WebSocket | None = None
        self._capacity = capacity
        # A browser answers pings ahead of its page, so the newest confirmed frames are kept too.
        self._margin = capacity // 4
        self._received = 0
        self._kept: deque[bytes] = deque()  # the newest frames, sent or not
        self._forgotten = 0  # how many came before those
        self._unconfirmed_bytes = 0
        self._turn = anyio.Lock(fast_acquire=True)
        self._change = Notifier()

    def can_resume_from(self, received: int) -> bool:
        return self._forgotten <= received <= self._forgotten + len(self._kept)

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
        async with self._turn:
            while self._unconfirmed_bytes >= self._capacity - self._margin:
                await self._change.wait()
            self._kept.append(frame)
            self._unconfirmed_bytes += _cost(frame)
            self._change.notify()

    async def carry(self, socket: WebSocket, received: int | None) -> None:
        """Use this socket until it ends. `received` is the client's count, if it is resuming."""
        previous, self.socket = self.socket, socket
        if previous:  # it died without our noticing
            previous.transport.abort()
        self.linger_scope.deadline = math.inf
        self._confirm(received or 0)
        if received is not None:
            greeting = Notification("session:resumed", {"received": self._received})
            await socket.send_frame(jsonrpc.encode(greeting))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._deliver, socket, received or 0)
            await socket.wait_closed()
            tasks.cancel_scope.cancel()
        if self.socket is socket:
            self.socket = None
            self.linger_scope.deadline = anyio.current_time() + (
                self.linger if socket.dropped else 0
            )

    async def _deliver(self, socket: WebSocket, sent: int) -> None:
        unasked = 0
        while self.socket is socket:
            if sent == self._forgotten + len(self._kept):
                await self._change.wait()
                continue
            frame = self._kept[sent - self._forgotten]
            await socket.send_frame(frame)
            sent += 1
            unasked += _cost(frame)
            if unasked >= self._capacity // 4:
                unasked = 0
                await self._ask_for_proof(socket, sent)

    async def _ask_for_proof(self, socket: WebSocket, sent: int) -> None:
        def confirm(pong: "asyncio.Future[float]") -> None:
            if not pong.cancelled() and not pong.exception() and self.socket is socket:
                self._confirm(sent)

        with suppress(ConnectionClosed):
            asyncio.ensure_future(await socket.ping()).add_done_callback(confirm)

    def _confirm(self, count: int) -> None:
        costs = [*map(_cost, self._kept)]
        arrived = count - self._forgotten
        self._unconfirmed_bytes = sum(costs[arrived:])
        surplus = sum(costs[:arrived]) - self._margin
        while surplus > 0:
            surplus -= _cost(self._kept.popleft())
            self._forgotten += 1
        self._change.notify()
