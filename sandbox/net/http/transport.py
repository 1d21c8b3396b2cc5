"""Runs httpx over the connections that an `Egress` opens."""

import select
import ssl
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, cast

import anyio
import certifi
import httpcore
import httpx
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.tls import TLSStream

from sandbox.net.egress import Connect

_MAX_IDLE_CONNECTIONS = 32
_IDLE_SECONDS = 30

# The system's authorities include a company's own; certifi's serve where the system has none.
_TLS = ssl.create_default_context()
_TLS.load_verify_locations(certifi.where())


class EgressTransport(httpx.AsyncBaseTransport):
    """A pool of connections, which outlives the clients that use it."""

    def __init__(self, connect: Connect) -> None:
        self._pool = httpcore.AsyncConnectionPool(
            ssl_context=_TLS,
            max_connections=None,  # or one session's slow sites would hold up everyone's
            max_keepalive_connections=_MAX_IDLE_CONNECTIONS,
            keepalive_expiry=_IDLE_SECONDS,
            network_backend=_Network(connect),
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        target = httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        response = await self._pool.handle_async_request(
            httpcore.Request(
                request.method, target, headers=request.headers.raw, content=request.stream
            )
        )
        return httpx.Response(response.status, headers=response.headers, stream=_Body(response))


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpcore.Response) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(cast(AsyncIterable[bytes], self._response.stream))

    async def aclose(self) -> None:
        await self._response.aclose()


class _Network(httpcore.AsyncNetworkBackend):
    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> "_Stream":
        return _Stream(await self._connect(host, port))


class _Stream(httpcore.AsyncNetworkStream):
    """Timeouts are ignored here: each call has one deadline over all that it does."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            return await self._stream.receive(max_bytes)
        except anyio.EndOfStream:
            return b""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            await self._stream.send(buffer)

    async def aclose(self) -> None:
        await anyio.aclose_forcefully(self._stream)

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> "_Stream":
        try:
            secured = await TLSStream.wrap(
                self._stream,
                hostname=server_hostname,
                ssl_context=ssl_context,
                standard_compatible=False,
            )
        except BaseException:
            await self.aclose()
            raise
        return _Stream(secured)

    def get_extra_info(self, info: str) -> Any:
        if info != "is_readable":  # which the pool asks, to learn if an idle server has hung up
            return None
        if (descriptor := self._stream.extra(SocketAttribute.raw_socket).fileno()) < 0:
            return True
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        return bool(poll.poll(0))
