"""One attempt at a request: its redirects, its bounded body, and its failures in plain words."""

import gzip
import io
import logging
import ssl
from contextlib import aclosing
from functools import cache

import anyio
import httpcore
import httpx

from sandbox.content.documents.packed import gunzip
from sandbox.net.egress import Egress
from sandbox.net.http.messages import (
    LARGE_BYTES,
    Interrupted,
    Reply,
    Request,
    TooLarge,
    TooManyRedirects,
)
from sandbox.net.http.transport import EgressTransport
from schemas.errors import InvalidParams, ToolError

# It would log every URL, and URLs can hold secrets.
logging.getLogger("httpx").setLevel(logging.WARNING)

_HEADERS = {"Accept-Encoding": "gzip", "User-Agent": "Towline"}
_BROKEN = (httpcore.RemoteProtocolError, anyio.BrokenResourceError, anyio.EndOfStream, OSError)


async def exchange(egress: Egress, request: Request) -> Reply:
    # A client of its own, so that cookies last through the redirects and no longer.
    client = httpx.AsyncClient(transport=_transport(egress), headers=_HEADERS, trust_env=False)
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
                if response.next_request is None:
                    return Reply(
                        url=str(response.url.copy_with(userinfo=b"")),
                        status=response.status_code,
                        headers=dict(response.headers),
                        charset=response.charset_encoding,
                        body=await _read(response, request),
                    )
                step = response.next_request
        raise TooManyRedirects(f"{host} answered with a redirect.")
    except ssl.SSLCertVerificationError as error:
        raise ToolError(f"The certificate of {host} is refused: {error.verify_message}.") from None
    except ssl.SSLError as error:
        raise ToolError(f"TLS with {host} failed: {error.reason}.") from None
    except (httpx.InvalidURL, UnicodeError) as error:
        raise InvalidParams(f"That is not a usable URL: {error!s:.100}.") from None
    except httpx.RemoteProtocolError:
        raise ToolError(f"{host} redirected to something that is not a URL.") from None
    except httpcore.LocalProtocolError:  # its message quotes the header, which may be a key
        raise ToolError("A configured header holds characters that HTTP forbids.") from None
    except _BROKEN:
        raise Interrupted(f"{host} broke off its answer, or did not answer in HTTP.") from None


@cache
def _transport(egress: Egress) -> EgressTransport:
    return EgressTransport(egress.connect)


async def _read(response: httpx.Response, request: Request) -> bytes:
    max_bytes, wait_for_room = request.max_bytes, request.wait_for_room
    too_large = TooLarge(f"{response.url.host} sent more than {max_bytes:,} bytes.")
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    buffer = io.BytesIO()
    async for piece in response.aiter_raw():  # httpx would unpack without a limit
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
