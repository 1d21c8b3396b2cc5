"""One client's WebSocket: websockets' sans-I/O protocol, driven by a connection.

Outside this file, a "frame" is a whole message, however many fragments it came in.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

import anyio
from websockets import CloseCode, Frame, Opcode, State
from websockets.protocol import SEND_EOF
from websockets.server import ServerProtocol

from gateway.transport.connection import Connection
from schemas.closing import client_ends_session

#: Seconds for a client to answer our close frame.
CLOSE_TIMEOUT = 1
#: Enough for the largest message in pieces of 1 kB.
MAX_FRAGMENTS = 100_000
#: Pings, and pongs that we didn't ask for, between two of our pings or while the client is behind.
MAX_PINGS = 10_000
_FLUSH_BYTES = 64 * 1024
#: What a close frame has room for.
_MAX_REASON_BYTES = 123
# Every frame needs these, and looking up an enum's member is slow.
_OPEN, _TEXT, _CLOSE = State.OPEN, Opcode.TEXT, Opcode.CLOSE

SocketHandler = Callable[["WebSocket"], Awaitable[None]]


class FrameTransport(Protocol):
    """What carries a session's frames: a socket, or something that outlives sockets."""

    def receive_frame(self) -> Awaitable[bytes | None]:
        """Return the client's next frame, or None when it has left for good."""

    async def send_frame(self, frame: bytes) -> None:
        """Deliver a frame, waiting while the client is slow. Does nothing once it has left."""

    def send_now(self, frame: bytes) -> bool:
        """Deliver a frame if that takes no waiting, and return whether it did."""
        return False


class ClientSocket(FrameTransport, Protocol):
    """What a client is served on: a WebSocket, or a pipe from inside the gateway."""

    #: The client's IP address.
    peer: str

    async def close(self, code: int, reason: str) -> None:
        """Tell the client why it is no longer served."""


ClientHandler = Callable[[ClientSocket], Awaitable[None]]


class WebSocket:
    """A connection after its upgrade.

    Frames sent in one turn of the event loop leave in one write, as writes cost the most.
    Pings and close frames are answered as they arrive, whether or not a task is reading.
    """

    def __init__(self, connection: Connection, max_size: int, ping_interval: float) -> None:
        self.connection = connection
        self.peer = connection.peer
        self._protocol = ServerProtocol(state=State.OPEN, max_size=max_size)
        self._loop = asyncio.get_running_loop()
        self._unflushed_bytes = 0
        self._is_text = False  # of the message that is arriving
        self._fragments: list[bytes] = []
        self._pings_received = 0
        self._on_pong: dict[bytes, Callable[[], None]] = {}  # by payload, oldest first
        self._ping_interval = ping_interval
        self._ping_timer = self._loop.call_later(ping_interval, self._keep_alive)
        self._accepting = True
        connection.divert(self._receive_data, self._receive_eof)

    @property
    def dropped(self) -> bool:
        """Whether it ended by accident, rather than by either side's decision."""
        protocol = self._protocol
        if protocol.close_rcvd and protocol.close_rcvd_then_sent:
            return not client_ends_session(protocol.close_rcvd.code)
        return protocol.close_sent is None

    def receive_frame(self) -> Awaitable[bytes | None]:
        return self.connection.receive()

    async def send_frame(self, frame: bytes) -> None:
        if self.connection.behind:
            await self.connection.drain()
            self._pings_received = 0
        self.send_now(frame)

    def send_now(self, frame: bytes) -> bool:
        if self.connection.behind:
            return False
        if self._protocol.state is _OPEN:
            self._protocol.send_text(frame)
            if not self._unflushed_bytes:
                self._loop.call_soon(self._flush)
            self._unflushed_bytes += len(frame)
            if self._unflushed_bytes >= _FLUSH_BYTES:
                self._flush()
        return True

    async def send_bytes(self, data: bytes) -> None:
        """Send a binary message, as `send_frame` sends text."""
        await self.connection.drain()
        if self._protocol.state is _OPEN:
            self._protocol.send_binary(data)
            self._flush()

    def ping(self, on_pong: Callable[[], None]) -> None:
        """Call `on_pong` when the client has received every frame so far.

        A client may answer only the latest of several pings. Earlier callbacks are then dropped.
        """
        payload = secrets.token_bytes(8)
        self._on_pong[payload] = on_pong
        self._send_ping(payload)

    async def close(self, code: int, reason: str) -> None:
        """Run the closing handshake, unless it has been run, and end the connection."""
        self._accepting = False
        self.connection.clear_inbox()  # or reading may stay paused, and miss the answer
        if self._protocol.state is _OPEN:
            reason = reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
            self._protocol.send_close(code, reason)
            self._flush()
        with anyio.move_on_after(CLOSE_TIMEOUT, shield=True):
            await self.connection.wait_closed()
        self.connection.abort()

    def _receive_data(self, data: bytes) -> None:
        self._protocol.receive_data(data)
        for frame in cast("list[Frame]", self._protocol.events_received()):
            if not self._accepting:
                break
            if frame.opcode is _TEXT and frame.fin:
                self._receive_message(bytes(frame.data), is_text=True)
            elif frame.opcode < _CLOSE:
                self._receive_fragment(frame)
            elif frame.opcode is not _CLOSE:
                self._receive_ping_or_pong(frame)
        self._flush()

    def _receive_fragment(self, frame: Frame) -> None:
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is _TEXT
        self._fragments.append(bytes(frame.data))
        if len(self._fragments) > MAX_FRAGMENTS:
            self._fail(CloseCode.MESSAGE_TOO_BIG, f"A message may have {MAX_FRAGMENTS} fragments.")
        elif frame.fin:
            message = b"".join(self._fragments)
            self._fragments.clear()
            self._receive_message(message, is_text=self._is_text)

    def _receive_message(self, message: bytes, *, is_text: bool) -> None:
        try:
            if is_text and not message.isascii():
                message.decode()
        except UnicodeDecodeError as error:
            self._fail(CloseCode.INVALID_DATA, f"Byte {error.start} of a text is not UTF-8.")
        else:
            self.connection.deliver(message)

    def _receive_ping_or_pong(self, frame: Frame) -> None:
        payload = bytes(frame.data)
        if frame.opcode is Opcode.PONG and payload in self._on_pong:
            while (oldest := next(iter(self._on_pong))) != payload:
                del self._on_pong[oldest]
            self._on_pong.pop(payload)()
            return
        # The protocol has queued a pong for each ping, even if the client never reads them.
        self._pings_received += 1
        if self._pings_received > MAX_PINGS:
            self._fail(CloseCode.POLICY_VIOLATION, f"Over {MAX_PINGS} pings or pongs in a burst.")

    def _receive_eof(self) -> None:
        self._ping_timer.cancel()
        self._fragments.clear()
        self._protocol.receive_eof()
        self._flush()

    def _fail(self, code: CloseCode, reason: str) -> None:
        self._accepting = False
        self._protocol.fail(code, reason)

    def _keep_alive(self) -> None:
        """Ping, to keep proxies awake and make their kernels try the client (see `dead_peers`).

        No answer is required, as a busy client gives none.
        """
        self._ping_timer = self._loop.call_later(self._ping_interval, self._keep_alive)
        if not self.connection.behind:
            self._pings_received = 0
            # It repeats an unanswered ping, for clients that answer only the latest.
            self._send_ping(next(reversed(self._on_pong), b""))

    def _send_ping(self, payload: bytes) -> None:
        if self._protocol.state is _OPEN:
            self._protocol.send_ping(payload)
            self._flush()

    def _flush(self) -> None:
        self._unflushed_bytes = 0
        if pieces := self._protocol.data_to_send():
            self.connection.write(pieces)
            if pieces[-1] == SEND_EOF:
                # A client that sends a close frame and holds on to TCP must not keep its session.
                self.connection.close(CLOSE_TIMEOUT / 2)
