"""One attempt at a request, made with httpx2 over the connections that an `Egress` opens."""

import gzip
import io
import logging
import select
import ssl
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing
from typing import Any, cast

import anyio
import httpcore2
import httpx2
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.tls import TLSStream

from sandbox.content.documents.packed import gunzip
from sandbox.net.egress import Egress
from sandbox.net.egress.streams import STREAM_ERRORS
from sandbox.net.http.fetch import (
    LARGE_BYTES,
    Interrupted,
    Reply,
    Request,
    TooLarge,
    TooManyRedirects,
)
from sandbox.net.tls import public_context
from schemas.errors import InvalidParams, ToolError

# The library would log every URL, and URLs can hold secrets.
logging.getLogger("httpx2").setLevel(logging.WARNING)

_HEADERS = {"Accept-Encoding": "gzip", "User-Agent": "Towline"}
_BROKEN = (httpcore2.RemoteProtocolError, anyio.EndOfStream, *STREAM_ERRORS)
_MAX_IDLE_CONNECTIONS = 32
_IDLE_SECONDS = 30

_TLS = public_context()


async def exchange(egress: Egress, request: Request) -> Reply:
    """Send a request once, follow its redirects, and raise any failure as a ToolError."""
    # A client of its own, so that cookies last through the redirects and no longer.
    client = httpx2.AsyncClient(transport=_transport_for(egress), headers=_HEADERS, trust_env=False)
    host = "the server"
    try:
        method = "GET" if request.body is None else "POST"
        step = client.build_request(
            method, request.url, headers=request.headers, content=request.body
        )
        for _ in range(request.max_redirects + 1):
            host = step.url.host
            if step.url.scheme not in ("http", "https") or not host:
                raise InvalidParams(
                    f"Only http:// and https:// URLs can be fetched, not {step.url!s:.100}."
                )
            async with aclosing(await client.send(step, stream=True)) as response:
                if not response.has_redirect_location:
                    return Reply(
                        url=str(response.url.copy_with(userinfo=b"")),
                        status=response.status_code,
                        headers=dict(response.headers),
                        charset=response.charset_encoding,
                        body=await _read(response, request),
                    )
                if response.next_request is None:
                    raise ToolError(f"{host} redirected to something that is not a URL.")
                step = response.next_request
        raise TooManyRedirects(f"{host} answered with a redirect.")
    except ssl.SSLCertVerificationError as error:
        raise ToolError(f"The certificate of {host} is refused: {error.verify_message}.") from None
    except ssl.SSLError as error:
        raise ToolError(f"TLS with {host} failed: {error.reason}.") from None
    except (httpx2.InvalidURL, UnicodeError) as error:
        raise InvalidParams(f"That is not a usable URL: {error!s:.100}.") from None
    except httpcore2.LocalProtocolError:  # its message quotes the header, which may be a key
        raise ToolError("A configured header holds characters that HTTP forbids.") from None
    except _BROKEN:
        raise Interrupted(f"{host} broke off its answer, or did not answer in HTTP.") from None


async def _read(response: httpx2.Response, request: Request) -> bytes:
    """The whole body, unpacked, unless it passes the request's `max_bytes`."""
    max_bytes, wait_for_room = request.max_bytes, request.wait_for_room
    too_large = TooLarge(f"{response.url.host} sent more than {max_bytes:,} bytes.")
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    buffer = io.BytesIO()
    async for piece in response.aiter_raw():  # aiter_bytes would unpack without a limit
        buffer.write(piece)
        if buffer.tell() > max_bytes:
            raise too_large
        if wait_for_room and buffer.tell() > LARGE_BYTES:
            await wait_for_room()
        await anyio.lowlevel.checkpoint()  # one read can hold ten thousand tiny chunks
    encoding = response.headers.get("content-encoding", "").lower()
    if encoding in ("br", "compress", "deflate", "zstd"):
        raise ToolError(f"{response.url.host} sent {encoding} data, though asked for gzip.")
    if encoding not in ("gzip", "x-gzip"):
        return buffer.getvalue()
    try:
        body = await gunzip(buffer.getvalue(), min(max_bytes, LARGE_BYTES))
        if len(body) > LARGE_BYTES:
            if wait_for_room:
                await wait_for_room()
            body = await gunzip(buffer.getvalue(), max_bytes)
    except gzip.BadGzipFile:
        raise ToolError(f"{response.url.host} sent damaged gzip data.") from None
    if len(body) > max_bytes:
        raise too_large
    return body


class _Transport(httpx2.AsyncBaseTransport):
    """A pool of connections, which outlives the clients that use it."""

    def __init__(self, egress: Egress) -> None:
        self._pool = httpcore2.AsyncConnectionPool(
            ssl_context=_TLS,
            max_connections=None,  # or one session's slow sites would hold up everyone's
            max_keepalive_connections=_MAX_IDLE_CONNECTIONS,
            keepalive_expiry=_IDLE_SECONDS,
            network_backend=_Network(egress),
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        target = httpcore2.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        response = await self._pool.handle_async_request(
            httpcore2.Request(
                request.method, target, headers=request.headers.raw, content=request.stream
            )
        )
        return httpx2.Response(response.status, headers=response.headers, stream=_Body(response))


def _transport_for(egress: Egress) -> _Transport:
    """A pool for each session, as each has its own policy."""
    if not isinstance(egress.http_pool, _Transport):
        egress.http_pool = _Transport(egress)
    return egress.http_pool


class _Body(httpx2.AsyncByteStream):
    """An httpcore2 response's body, as httpx2 wants it."""

    def __init__(self, response: httpcore2.Response) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(cast(AsyncIterable[bytes], self._response.stream))

    async def aclose(self) -> None:
        await self._response.aclose()


class _Network(httpcore2.AsyncNetworkBackend):
    """The network as httpcore2 sees it: only the connections that an `Egress` opens."""

    def __init__(self, egress: Egress) -> None:
        self._egress = egress

    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> "_Stream":
        return _Stream(await self._egress.connect(host, port))


class _Stream(httpcore2.AsyncNetworkStream):
    """An anyio stream as httpcore2 wants it. It ignores timeouts: a call has one deadline."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._socket = stream.extra(SocketAttribute.raw_socket, None)  # not there once closed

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
        if not self._socket or (descriptor := self._socket.fileno()) < 0:
            return True
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        return bool(poll.poll(0))
