"""The proxy through which one Chromium reaches its session's network, and nobody else does."""

from __future__ import annotations

import base64
import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

import anyio
from anyio.abc import ByteStream, SocketListener, SocketStream
from anyio.streams.buffered import BufferedByteStream

from sandbox.concurrency.background import Background, open_background
from sandbox.net.egress import Connect, serve_proxy
from sandbox.net.egress.streams import MAX_HEAD_BYTES, STREAM_ERRORS

if TYPE_CHECKING:
    from playwright.async_api import ProxySettings

#: Chromium keeps to 32 or so for pages and 255 for WebSockets.
MAX_CONNECTIONS = 320
_LOGIN_TIMEOUT = 30
_CHALLENGE = (
    b"HTTP/1.1 407 Proxy Authentication Required\r\n"
    b'Proxy-Authenticate: Basic realm="towline"\r\nContent-Length: 0\r\nConnection: close\r\n\r\n'
)


@asynccontextmanager
async def open_proxy(
    connect: Connect, jailed: socket.socket | None
) -> AsyncIterator[ProxySettings]:
    """Serve a proxy that leads where `connect` does. Its connections end with the block.

    `enclosed` is a listener inside Chromium's own network. Without one, the proxy gets a port on
    the host, where other programs could reach it, and so a password.
    """
    listening = jailed or socket.create_server(("127.0.0.1", 0))
    settings: ProxySettings = {"server": f"http://127.0.0.1:{listening.getsockname()[1]}"}
    login = None
    if not jailed:
        password = secrets.token_urlsafe()
        settings["username"], settings["password"] = "session", password
        login = base64.b64encode(f"session:{password}".encode())
    listener = await SocketListener.from_socket(listening)
    async with listener, open_background() as background:
        background.keep_running(_Proxy(connect, background, login).serve, listener)
        yield settings


class _Proxy:
    def __init__(self, connect: Connect, background: Background, login: bytes | None) -> None:
        self._connect = connect
        self._background = background
        self._login = login
        self._connections = 0

    async def serve(self, listener: SocketListener) -> None:
        while True:
            client = await _accept(listener)
            if self._connections < MAX_CONNECTIONS:
                self._connections += 1
                self._background.start(self._serve_client, client)
            else:
                await client.aclose()

    async def _serve_client(self, client: SocketStream) -> None:
        try:
            async with client:
                if stream := await _log_in(client, self._login) if self._login else client:
                    await serve_proxy(stream, self._connect)
        finally:
            self._connections -= 1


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
