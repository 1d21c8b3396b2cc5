"""The client's end of a session's frames, which resumes by itself if the session lingers."""

import asyncio
import socket
import time
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec
from websockets import ConnectionClosed, State
from websockets.asyncio.client import ClientConnection

from gateway import liveness
from gateway.client.dialler import Dialler
from gateway.client.errors import ConnectionFailed, ConnectionLost, Refused
from schemas.closing import gateway_ends_session

_DEAD_GATEWAY_SECONDS = 30
_GOODBYE_SECONDS = 2
_LONGEST_PAUSE = 2
#: What a proxy, or a gateway that is busy, may answer for a while.
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Line:
    def __init__(self, dialler: Dialler, first: ClientConnection) -> None:
        self._dialler = dialler
        self._socket = first
        self._resuming = False
        self._info: dict[str, Any] = {}
        self._sent = self._received = 0
        self._unconfirmed: deque[bytes] = deque()  # the last of the frames sent

    def linger_as(self, info: dict[str, Any]) -> None:
        """Learn from `session:info` how to resume."""
        self._info = info

    def confirm(self, count: int) -> None:
        """Forget the first `count` frames sent, which are known to have arrived."""
        while self._unconfirmed and len(self._unconfirmed) > self._sent - count:
            self._unconfirmed.popleft()

    @property
    def sent(self) -> int:
        return self._sent

    @property
    def has_dropped(self) -> bool:
        """Whether the socket is gone. While we aren't reading, only the kernel knows."""
        tcp: socket.socket | None = self._socket.transport.get_extra_info("socket")
        return self._socket.transport.is_closing() or not tcp or liveness.has_hung_up(tcp)

    async def send(self, frame: bytes) -> None:
        """A drop isn't raised here: `receive` either mends it or reports it."""
        self._sent += 1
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
                if not self._can_resume():
                    reason = closed.rcvd.reason if closed.rcvd else "The connection dropped."
                    raise ConnectionLost(reason or "The session was closed.") from None
                await self._resume()
            else:
                self._received += 1
                return frame

    async def watch_for_silence(self) -> None:
        """Turn a network that has gone quiet into a drop. Runs until cancelled."""
        while True:
            transport = self._socket.transport
            tcp: socket.socket | None = transport.get_extra_info("socket")
            if tcp and not transport.is_closing():
                liveness.keep_probing(tcp, _DEAD_GATEWAY_SECONDS)
                if liveness.has_vanished(tcp, _DEAD_GATEWAY_SECONDS):
                    transport.abort()
            await asyncio.sleep(_DEAD_GATEWAY_SECONDS / 6)

    async def close(self) -> None:
        """End the session. If it lingers after a drop, that takes one more socket."""
        with suppress(TimeoutError, ConnectionFailed):
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await self._say_goodbye()
                if self._info.get("resume_key") and not self._gateway_closed():
                    await self._redial()
                    await self._say_goodbye()

    def _gateway_closed(self) -> bool:
        """Whether a close frame has come that is the gateway's last word, and not a proxy's."""
        close = self._socket.protocol.close_rcvd
        return close is not None and gateway_ends_session(close.code, close.reason)

    def _can_resume(self) -> bool:
        protocol = self._socket.protocol
        we_closed = protocol.close_sent and not protocol.close_rcvd_then_sent
        return bool(self._info.get("resume_key")) and not we_closed and not self._gateway_closed()

    async def _say_goodbye(self) -> None:
        async def discard_frames() -> None:  # the gateway's goodbye comes behind them
            with suppress(ConnectionClosed):
                while True:
                    await self._socket.recv(decode=False)
                    self._received += 1

        if self._socket.state is State.CLOSED:
            return  # asyncio can fail to abort a transport that has closed already
        try:
            await asyncio.gather(self._socket.close(), discard_frames())
        except asyncio.CancelledError:
            self._socket.transport.abort()
            raise

    async def _resume(self) -> None:
        self._resuming = True
        give_up, pause = time.monotonic() + self._info["linger"], 0.01
        while True:
            try:
                await self._catch_up()
                self._resuming = False
                return
            except (ConnectionFailed, ConnectionClosed) as error:
                final = isinstance(error, Refused) and error.status not in _PASSING_STATUSES
                if final or time.monotonic() > give_up:
                    raise ConnectionLost(f"The session could not be resumed: {error}") from None
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _redial(self) -> ClientConnection:
        query = {"received": self._received, "replica": self._info["replica"]}
        self._socket = await self._dialler.dial(self._info["resume_key"], query, patience=0)
        return self._socket

    async def _catch_up(self) -> None:
        fresh = await self._redial()
        delivered = msgspec.json.decode(await fresh.recv(decode=False))["params"]["received"]
        self.confirm(delivered)
        while delivered < self._sent:  # more may be added meanwhile
            await fresh.send(self._unconfirmed[delivered - self._sent], text=True)
            delivered += 1
