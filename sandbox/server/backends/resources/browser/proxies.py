"""A proxy for each context, which only that context can use."""

from __future__ import annotations

import base64
import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from ipaddress import IPv4Address
from typing import TYPE_CHECKING, Protocol

import anyio
from anyio.abc import ByteStream, SocketAttribute, SocketListener, SocketStream
from anyio.streams.buffered import BufferedByteStream

from sandbox.background import Background, open_background
from sandbox.boxes.egress import Connect, serve_proxy
from sandbox.boxes.egress.http_peer import MAX_HEAD_BYTES, STREAM_ERRORS

if TYPE_CHECKING:
    from playwright.async_api import ProxySettings

#: Chromium keeps to 32 or so for pages and 255 for WebSockets.
MAX_CONNECTIONS = 320
_LOGIN_TIMEOUT = 30
_CHALLENGE = (
    b"HTTP/1.1 407 Proxy Authentication Required\r\n"
    b'Proxy-Authenticate: Basic realm="towline"\r\nContent-Length: 0\r\nConnection: close\r\n\r\n'
)


class Proxies(Protocol):
    def open(self, connect: Connect) -> AbstractAsyncContextManager[ProxySettings]:
        """Serve a proxy that leads where `connect` does. Its connections end with the block."""


class _Proxy:
    def __init__(self, connect: Connect, background: Background, login: bytes | None) -> None:
        self._connect = connect
        self._background = background
        self._login = login
        self._connections = 0

    async def admit(self, client: SocketStream) -> None:
        if self._connections < MAX_CONNECTIONS:
            self._connections += 1
            self._background.start(self._serve, client)
        else:
            await client.aclose()

    async def _serve(self, client: SocketStream) -> None:
        try:
            async with client:
                if stream := await _log_in(client, self._login) if self._login else client:
                    await serve_proxy(stream, self._connect)
        finally:
            self._connections -= 1


class EnclosedProxies:
    """One listener inside Chromium's own network. The address that is dialled names the context."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._port = listener.getsockname()[1]
        self._proxies: dict[str, _Proxy] = {}

    async def serve(self) -> None:
        async with await SocketListener.from_socket(self._listener) as listener:
            while True:
                client = await _accept(listener)
                if proxy := self._proxies.get(client.extra(SocketAttribute.local_address)[0]):
                    await proxy.admit(client)
                else:
                    await client.aclose()

    @asynccontextmanager
    async def open(self, connect: Connect) -> AsyncIterator[ProxySettings]:
        while (address := _loopback_address()) in self._proxies:
            pass
        async with open_background() as background:
            self._proxies[address] = _Proxy(connect, background, None)
            try:
                yield {"server": f"http://{address}:{self._port}"}
            finally:
                del self._proxies[address]


class LoopbackProxies:
    """For a Chromium that shares the host's network: a port and a password for each context."""

    @asynccontextmanager
    async def open(self, connect: Connect) -> AsyncIterator[ProxySettings]:
        async def serve(proxy: _Proxy) -> None:
            while True:
                await proxy.admit(await _accept(listener))

        password = secrets.token_urlsafe()
        login = base64.b64encode(f"session:{password}".encode())
        listener = await SocketListener.from_socket(socket.create_server(("127.0.0.1", 0)))
        async with listener, open_background() as background:
            background.start(serve, _Proxy(connect, background, login))
            server = f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
            yield {"server": server, "username": "session", "password": password}


def _loopback_address() -> str:
    return str(IPv4Address("127.1.0.0") + secrets.randbelow(2**23))


async def _accept(listener: SocketListener) -> SocketStream:
    while True:
        try:
            return await listener.accept()
        except OSError:  # out of descriptors, or the client gave up
            await anyio.sleep(0.05)


async def _log_in(client: SocketStream, login: bytes) -> ByteStream | None:
    """Return the stream from its start if its first request has the password; else ask for it."""
    stream = BufferedByteStream(client)
    unreadable = (anyio.IncompleteRead, anyio.DelimiterNotFound, *STREAM_ERRORS)
    with anyio.move_on_after(_LOGIN_TIMEOUT), suppress(*unreadable):
        head = await stream.receive_until(b"\r\n\r\n", MAX_HEAD_BYTES) + b"\r\n\r\n"
        offered = re.search(rb"\r\nproxy-authorization: Basic (\S+)", head, re.IGNORECASE)
        if offered and secrets.compare_digest(offered[1], login):
            replayed = BufferedByteStream(client)
            replayed.feed_data(head + stream.buffer)
            return replayed
        await client.send(_CHALLENGE)
    return None
