"""Sending and receiving a session's frames, across as many sockets as it takes."""

import asyncio
import socket
import time
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
from websockets import CloseCode, ConnectionClosed, State
from websockets.asyncio.client import ClientConnection

from . import liveness
from .connector import Connector
from .errors import ConnectionFailed, ConnectionLost, Refused

_DEAD_PEER_TIMEOUT = 30
_CLOSE_TIMEOUT = 2
_MAX_BACKOFF = 2
#: What a proxy, or a gateway that is busy, may answer for a while.
_RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
#: Close codes that leave a session lingering: a drop, and a proxy's failure or restart.
_RESUMABLE_CODES = (1006, 1011, 1012, 1013, 1014)
#: The reason that tells the gateway's own 1001 from that of a proxy which reloads.
_STOPPING = "The gateway is stopping."

# asyncio allocates 256 kB for every read. glibc maps and unmaps a block of that size each time,
# which is a third of a small call's cost, until a larger one has been freed (mallopt(3)).
bytes(512 * 1024)


class FrameTransport:
    """The client's end of a session. If the session lingers, it resumes after a drop."""

    def __init__(self, connector: Connector, first: ClientConnection) -> None:
        self._connector = connector
        self._socket = first
        self._resuming = False
        self._info: dict[str, Any] = {}
        self.sent = self._received = 0
        self._unconfirmed: deque[bytes] = deque()  # the last of the frames sent

    def enable_resume(self, info: dict[str, Any]) -> None:
        """Learn from `session:info` how to resume."""
        self._info = info

    def confirm(self, count: int) -> None:
        """Forget the first `count` frames sent, which are known to have arrived."""
        while self._unconfirmed and len(self._unconfirmed) > self.sent - count:
            self._unconfirmed.popleft()

    @property
    def has_dropped(self) -> bool:
        """Whether the socket is gone. While we aren't reading, only the kernel knows."""
        tcp = self._tcp_socket()
        return not tcp or liveness.has_hung_up(tcp)

    async def send(self, frame: bytes) -> None:
        """Send a frame. A drop isn't raised here: `receive` either resumes or reports it."""
        self.sent += 1
        if self._info.get("resume_key"):
            self._unconfirmed.append(frame)
        if not self._resuming:
            with suppress(ConnectionClosed):
                await self._socket.send(frame, text=True)

    async def receive(self) -> bytes:
        while True:
            try:
                frame = await self._socket.recv(decode=False)
            except ConnectionClosed as closed:
                if (closed.sent and not closed.rcvd_then_sent) or not self._still_lingers():
                    reason = closed.rcvd.reason if closed.rcvd else "The connection dropped."
                    raise ConnectionLost(reason or "The session was closed.") from None
                await self._resume()
            else:
                self._received += 1
                return frame

    async def monitor_peer(self) -> None:
        """Turn a network that has gone quiet into a drop. Runs until cancelled."""
        while True:
            if tcp := self._tcp_socket():
                liveness.keep_probing(tcp, _DEAD_PEER_TIMEOUT)
                if liveness.has_vanished(tcp, _DEAD_PEER_TIMEOUT):
                    self._stream.abort()
            await asyncio.sleep(_DEAD_PEER_TIMEOUT / 6)

    async def close(self) -> None:
        """End the session. If it lingers after a drop, that takes one more socket."""
        with suppress(asyncio.TimeoutError, ConnectionFailed):
            await asyncio.wait_for(self._end_session(), _CLOSE_TIMEOUT)

    @property
    def _stream(self) -> asyncio.Transport:
        """The asyncio transport. websockets has no documented way to reach the TCP connection."""
        return self._socket.transport

    def _tcp_socket(self) -> socket.socket | None:
        return None if self._stream.is_closing() else self._stream.get_extra_info("socket")

    def _still_lingers(self) -> bool:
        """Whether the session outlives the socket that has just closed."""
        if not self._info.get("resume_key"):
            return False
        if self._socket.close_code == CloseCode.GOING_AWAY:
            return self._socket.close_reason != _STOPPING
        return self._socket.close_code in _RESUMABLE_CODES

    async def _end_session(self) -> None:
        await self._close_socket()
        if self._still_lingers():
            await self._reconnect()
            await self._close_socket()

    async def _close_socket(self) -> None:
        async def discard_frames() -> None:  # the gateway's close frame comes behind them
            with suppress(ConnectionClosed):
                while True:
                    await self._socket.recv(decode=False)
                    self._received += 1

        if self._socket.state is State.CLOSED:
            return  # asyncio can fail to abort a transport that has closed already
        try:
            await asyncio.gather(self._socket.close(), discard_frames())
        except asyncio.CancelledError:
            self._stream.abort()
            raise

    async def _resume(self) -> None:
        self._resuming = True
        deadline, pause = time.monotonic() + self._info["linger"], 0.01
        while True:
            try:
                await self._resend()
                self._resuming = False
                return
            except (ConnectionFailed, ConnectionClosed) as error:
                final = isinstance(error, Refused) and error.status not in _RETRY_STATUSES
                if final or time.monotonic() > deadline:
                    raise ConnectionLost(f"The session could not be resumed: {error}") from None
            await asyncio.sleep(pause)
            pause = min(pause * 2, _MAX_BACKOFF)

    async def _reconnect(self) -> ClientConnection:
        query = {"received": self._received, "replica": self._info["replica"]}
        self._socket = await self._connector.connect(self._info["resume_key"], query, retry_for=0)
        return self._socket

    async def _resend(self) -> None:
        fresh = await self._reconnect()
        delivered = msgspec.json.decode(await fresh.recv(decode=False))["params"]["received"]
        self.confirm(delivered)
        while delivered < self.sent:  # more may be added meanwhile
            await fresh.send(self._unconfirmed[delivered - self.sent], text=True)
            delivered += 1
