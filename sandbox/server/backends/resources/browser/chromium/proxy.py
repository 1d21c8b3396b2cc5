"""The proxy through which one Chromium reaches its session's network, and nobody else does."""

from __future__ import annotations

import base64
import math
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

import anyio
import h11
from anyio.abc import ByteStream, SocketListener, SocketStream

from sandbox.concurrency.background import Background, open_background
from sandbox.net.egress import Destination, Response
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.network.box_tls import BrowserConnection

#: Chromium keeps to 32 or so for pages and 255 for WebSockets.
MAX_CONNECTIONS = 320
_LOGIN_TIMEOUT = 30
_CHALLENGE = Response(407, headers={"Proxy-Authenticate": 'Basic realm="towline"'})


class Network(Protocol):
    """Where a browser's requests go. The two methods are the arguments of `serve_proxy`."""

    async def connect(self, host: str, port: int) -> ByteStream: ...

    async def route(self, destination: Destination, request: h11.Request) -> Response | None: ...


@asynccontextmanager
async def open_proxy(
    network: Network, jailed: socket.socket | None
) -> AsyncIterator[pw.ProxySettings]:
    """Serve a proxy into `network`. Its connections end with the block.

    `jailed` is a listener inside Chromium's own network. Without one, the proxy gets a port on
    the host, where other programs could reach it, and so a password.
    """
    listening = jailed or socket.create_server(("127.0.0.1", 0))
    settings: pw.ProxySettings = {"server": f"http://127.0.0.1:{listening.getsockname()[1]}"}
    login = None
    if not jailed:
        password = secrets.token_urlsafe()
        settings["username"], settings["password"] = "session", password
        login = b"Basic " + base64.b64encode(f"session:{password}".encode())
    listener = await SocketListener.from_socket(listening)
    async with listener, open_background() as background:
        background.keep_running(_Proxy(network, background, login).serve, listener)
        yield settings


class _Proxy:
    def __init__(self, network: Network, background: Background, login: bytes | None) -> None:
        self._network = network
        self._background = background
        self._login = login
        self._connections = 0

    async def serve(self, listener: SocketListener) -> None:
        while True:
            try:
                client = await listener.accept()
            except OSError:  # out of descriptors, or the client gave up
                await anyio.sleep(0.05)
                continue
            if self._connections < MAX_CONNECTIONS:
                self._connections += 1
                self._background.start(self._serve_client, client)
            else:
                await client.aclose()

    async def _serve_client(self, client: SocketStream) -> None:
        """If there is a password, a connection's first request must have it, and come in time."""
        until_login = anyio.move_on_after(_LOGIN_TIMEOUT if self._login else None)

        async def route(destination: Destination, request: h11.Request) -> Response | None:
            if self._login and until_login.deadline != math.inf:
                offered = dict(request.headers).get(b"proxy-authorization", b"")
                if not secrets.compare_digest(offered, self._login):
                    return _CHALLENGE
                until_login.deadline = math.inf
            return await self._network.route(destination, request)

        try:
            with until_login:
                await BrowserConnection(client, self._network.connect, route).run()
        finally:
            self._connections -= 1
