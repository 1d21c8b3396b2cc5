"""Opens the TLS between Chromium and servers in the box, so that the localhost guard can read it.

No authority vouches for a `localhost`, so Chromium takes our certificate just when it would have
taken the server's own: with `ignore_https_errors`.
"""

from __future__ import annotations

import ssl
from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream

from sandbox.net.egress import Connect, Destination, Route, messages
from sandbox.net.egress.proxy import ProxyConnection
from sandbox.net.egress.streams import STREAM_ERRORS, HttpPeer, close_now
from sandbox.server.backends import InvalidParams, ToolError
from sandbox.server.backends.resources.browser.network.urls import is_in_box

_HANDSHAKE_TIMEOUT = 30


class BrowserConnection(ProxyConnection):
    """A connection to the proxy, whose `route` also sees the HTTPS requests to the box."""

    async def _carry_tunnel(self, destination: Destination, origin: HttpPeer) -> None:
        if not is_in_box(destination.host):
            return await super()._carry_tunnel(destination, origin)
        unused = [origin.stream]

        async def connect(host: str, port: int) -> ByteStream:
            # Chromium opens tunnels ahead of need, and the server may since have hung up.
            if unused and (secured := await _secure(unused.pop(), host)):
                return secured
            if secured := await _secure(await self._connect(host, port), host):
                return secured
            raise ToolError(f"The server on {host}:{port} did not answer in TLS. Try http://.")

        client = BufferedByteStream(self._client.stream)
        client.feed_data(self._client.unread)
        context = await anyio.to_thread.run_sync(_server_context)
        if opened := await _shake_hands(client, context):
            await _OpenedConnection(opened, connect, self._route, destination).run()
        return None


class _OpenedConnection(ProxyConnection):
    """The HTTP inside a tunnel. Its requests are routed with their whole `https:` URLs."""

    def __init__(
        self, client: ByteStream, connect: Connect, route: Route | None, server: Destination
    ) -> None:
        super().__init__(client, connect, route)
        self._server = server

    async def _handle(self, request: h11.Request) -> None:
        method, path = request.method, request.target
        if method == b"CONNECT" or not path.startswith(b"/"):
            raise InvalidParams("A request in a tunnel must be for a path.")
        headers = messages.headers_to_forward(request)
        url = b"https://" + dict(request.headers).get(b"host", b"") + path
        whole = h11.Request(method=method, target=url, headers=headers)
        if self._route and (response := await self._route(self._server, whole)):
            await self._respond(response, method)
        else:
            outgoing = h11.Request(method=method, target=path, headers=headers)
            await self._forward(self._server, outgoing)


class _Tls(TLSStream):
    async def send_eof(self) -> None:
        """End the transport's direction, so that a WebSocket learns that its other end has gone."""
        if isinstance(self.transport_stream, ByteStream):
            await self.transport_stream.send_eof()


def _server_context() -> ssl.SSLContext:
    from sandbox.net.secrets.authority import server_context  # slow to import

    return server_context("localhost")


async def _secure(server: ByteStream, host: str) -> TLSStream | None:
    """Speak TLS to a server in the box, whatever its certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return await _shake_hands(server, context, host)


async def _shake_hands(
    stream: ByteStream, context: ssl.SSLContext, host: str | None = None
) -> TLSStream | None:
    """Start TLS, as the server if there is no `host`. If that fails, the stream is closed."""
    secured = None
    try:
        with anyio.move_on_after(_HANDSHAKE_TIMEOUT), suppress(anyio.EndOfStream, *STREAM_ERRORS):
            secured = await _Tls.wrap(
                stream,
                server_side=not host,
                hostname=host,
                ssl_context=context,
                standard_compatible=False,
            )
    finally:
        if not secured:
            await close_now(stream)
    return secured
