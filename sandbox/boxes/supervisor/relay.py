"""Relaying connections: from the gateway to the box's servers, and from the box to the proxy."""

from __future__ import annotations

import _socket as socket  # the same module, without its imports
import errno
import os

from sandbox.in_box import Channel, loop, wire

#: How long a program has to read the last of what was sent to it.
_SECONDS_TO_DELIVER = 300

_proxy_listener: list[socket.socket] = []


def listen_for_proxy_clients() -> int:
    """Listen on the box's loopback, and return the port."""
    listener = socket.socket()
    listener.bind(("127.0.0.1", 0))
    listener.listen(1024)
    listener.setblocking(False)
    _proxy_listener.append(listener)
    return int(listener.getsockname()[1])


async def accept(channel: Channel) -> None:
    """Wait for the next client of the proxy, say so, and relay it."""
    listener = _proxy_listener[0]
    while True:
        await loop.wait(read=[listener.fileno()])
        try:
            fd, _ = listener._accept()  # type: ignore[attr-defined]
            break
        except OSError:  # out of descriptors, or the client gave up
            await loop.wait(timeout=0.05)
    await _relay(channel, socket.socket(fileno=fd))


async def connect(channel: Channel, address: int | str) -> None:
    """Connect to a port on the box's loopback or to a Unix socket, say so, and relay it."""
    if isinstance(address, str):
        connection = await _dial(socket.AF_UNIX, address)
    else:
        try:
            connection = await _dial(socket.AF_INET, ("127.0.0.1", address))
        except ConnectionRefusedError as refusal:
            try:  # a server that listens on "localhost" may have taken only this one
                connection = await _dial(socket.AF_INET6, ("::1", address))
            except OSError:
                raise refusal from None
    await _relay(channel, connection)


async def _dial(family: int, address: str | tuple[str, int]) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.setblocking(False)
        status = connection.connect_ex(address)
        if status == errno.EINPROGRESS:
            await loop.wait(write=[connection.fileno()])
            status = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if status == errno.EAGAIN:  # a full listen queue, not to be taken for the process limit
            status = errno.ECONNREFUSED
        if status:
            raise OSError(status, os.strerror(status))
    except BaseException:
        connection.close()
        raise
    return connection


async def _relay(channel: Channel, connection: socket.socket) -> None:
    """Copy both ways, until both have ended or the gateway closes the channel.

    As on a socket, what the gateway sent before it closed is still delivered.
    """

    async def copy_in() -> None:
        try:
            while data := await channel.receive():
                await loop.write_all(connection.fileno(), data)
            connection.shutdown(socket.SHUT_WR)
        except OSError:  # the other end has gone, but what it wrote is still to be sent
            pass
        finished.append(True)

    async def close_when_delivered() -> None:
        await loop.wait(lambda: finished, timeout=_SECONDS_TO_DELIVER)
        loop.cancel(delivery)
        connection.close()

    finished: list[bool] = []
    connection.setblocking(False)
    loop.start(delivery := copy_in())  # on its own, as closing the channel must not stop it
    try:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await channel.tell("connected")
        await channel.copy_from(connection.fileno())
        await channel.send(b"", wire.END)
        await loop.wait(lambda: finished)
    finally:
        channel.deliver(wire.END, b"")
        loop.start(close_when_delivered())
