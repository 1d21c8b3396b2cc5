"""Serving the programs of a box that know of no proxy.

A program's SYN is held back while the gateway connects to the real server. Then it is let through
to the gateway's listener, or answered with a reset. So `connect` succeeds only if it really has.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
from anyio.abc import SocketStream

from sandbox.boxes.network.capture import CapturedNetwork
from sandbox.boxes.network.packets import Endpoint, Packet
from sandbox.boxes.network.resolver import Resolver
from sandbox.concurrency.background import Background
from sandbox.net.egress import Connect
from sandbox.net.egress.streams import STREAM_ERRORS, splice
from schemas.errors import ToolError

#: Seconds for a program to finish its handshake. It does so at once, unless it has given up.
_HANDSHAKE_TIMEOUT = 10
#: Queries and SYNs. They cost the gateway's one core, which no limit of the box counts.
MAX_PACKETS_PER_SECOND = 2000


@dataclass
class _Attempt:
    """A connection that a program has begun, from its SYN until it is accepted."""

    client: socket.socket | None = None
    accepted: anyio.Event = field(default_factory=anyio.Event)


class Interceptor:
    """Answers a box's DNS queries, and carries its connections to the hosts that they are for.

    Args:
        room: Has a place for each connection that the box may yet open.
    """

    def __init__(
        self,
        network: CapturedNetwork,
        connect: Connect,
        is_allowed: Callable[[str], bool],
        room: anyio.Semaphore,
    ) -> None:
        self._network = network
        self._connect = connect
        self._resolver = Resolver(is_allowed)
        self._room = room
        self._attempts: dict[tuple[Endpoint, Endpoint], _Attempt] = {}

    async def serve(self) -> None:
        """Run until cancelled."""
        await anyio.wait_readable(self._network.log)  # most boxes get no further
        async with anyio.create_task_group() as tasks:
            background = Background(tasks)
            background.start(self._accept)
            while True:
                began = anyio.current_time()
                for _ in range(MAX_PACKETS_PER_SECOND):
                    with suppress(OSError):  # the log overflowed, and the programs will send again
                        if packet := Packet.from_log(self._network.log.recv(4096)):
                            self._handle(packet, background)
                    await anyio.wait_readable(self._network.log)
                await anyio.sleep_until(began + 1)

    def _handle(self, packet: Packet, background: Background) -> None:
        if packet.protocol == socket.IPPROTO_UDP:
            if answer := self._resolver.answer(packet.datagram):
                self._send(packet.udp_reply(answer))
        elif (ends := (packet.source, packet.destination)) not in self._attempts:
            with suppress(anyio.WouldBlock):  # the program waits its turn by repeating its SYN
                self._room.acquire_nowait()
                self._attempts[ends] = _Attempt()
                background.start(self._carry, packet)

    async def _carry(self, syn: Packet) -> None:
        ends, (address, port) = (syn.source, syn.destination), syn.destination
        attempt = self._attempts[ends]
        try:
            try:
                server = await self._connect(self._resolver.host_at(address), port)
            except ToolError:
                self._send(syn.reset())
                return
            with suppress(ValueError, *STREAM_ERRORS):  # ValueError: the client has reset it
                async with server:
                    self._send(syn.replay())
                    with anyio.move_on_after(_HANDSHAKE_TIMEOUT):
                        await attempt.accepted.wait()
                    if attempt.client:
                        async with await SocketStream.from_socket(attempt.client) as client:
                            attempt.client = None  # the stream closes it
                            await splice(client, server)
        finally:
            if attempt.client:
                attempt.client.close()
            if not attempt.accepted.is_set():
                del self._attempts[ends]
            self._room.release()

    async def _accept(self) -> None:
        listener = self._network.listener
        while True:
            await anyio.wait_readable(listener)
            try:
                client, source = listener.accept()
            except OSError:  # out of descriptors, or the client gave up
                await anyio.sleep(0.05)
                continue
            if attempt := self._attempts.pop((source, client.getsockname()), None):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                attempt.client = client
                attempt.accepted.set()
            else:
                client.close()

    def _send(self, packet: bytes) -> None:
        with suppress(OSError):  # as on any network, a packet may be lost
            self._network.sender.sendto(packet, ("127.0.0.1", 0))
