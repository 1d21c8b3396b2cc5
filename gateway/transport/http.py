"""HTTP/1.1 on one connection: h11 reads each request's head, and a handler answers it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus
from urllib.parse import parse_qsl

import anyio
import h11
from websockets import Headers, InvalidHeaderValue

from gateway.transport.connection import Connection

logger = logging.getLogger(__name__)

#: The request line and headers. Sign-on proxies add cookies and tokens of tens of kilobytes.
MAX_HEAD_BYTES = 128 * 1024
MAX_HEADERS = 256
#: Seconds for each of a TLS handshake, a connection's first byte, and the rest of a head.
HEAD_TIMEOUT = 10
#: Seconds between requests. Longer than the 60 of common proxies, so that they close first.
IDLE_TIMEOUT = 75
#: Seconds for the client to take a response.
RESPONSE_TIMEOUT = 60
#: Seconds for the client to close its side after we have closed ours.
CLOSE_TIMEOUT = 10

_HEAD_TOO_LARGE = f"A request's head may have {MAX_HEAD_BYTES} bytes and {MAX_HEADERS} headers."


@dataclass
class Response:
    """A handler's answer."""

    status: int
    body: bytes
    headers: dict[str, str]

    @classmethod
    def text(cls, status: int, line: str) -> "Response":
        return cls(status, f"{line}\n".encode(), {"Content-Type": "text/plain; charset=utf-8"})


@dataclass
class Upgrade:
    """A handler's answer that switches protocols: the 101 response, and what takes over after it.

    The request is let go before `serve` runs, so an idle socket doesn't keep its cookies.
    """

    head: bytes
    serve: Callable[[Connection], Awaitable[None]]


class Rejection(Exception):
    """A refusal of a request, with the status and the message that the client gets."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.response = Response.text(status, message)
        self.response.headers |= headers or {}


class Request:
    """A request's head. No route takes a body, so none is ever read."""

    def __init__(self, head: h11.Request, peer: str) -> None:
        self.method = head.method.decode()
        self.version = f"HTTP/{head.http_version.decode()}"
        self.path, _, query = head.target.decode().partition("?")
        #: A `+` stays one, as base64 tokens are pasted unescaped.
        self.query = dict(parse_qsl(query.replace("+", "%2B")))
        self.headers = Headers()
        for name, value in head.headers.raw_items():
            self.headers[name.decode()] = value.decode("latin-1")
        self.peer = peer
        length = self.headers.get("Content-Length", "0")
        self.has_body = "Transfer-Encoding" in self.headers or int(length) > 0

    def header_list(self, name: str) -> list[str]:
        """Return the comma-separated items of all headers with this name."""
        return [item.strip() for value in self.headers.get_all(name) for item in value.split(",")]


Handler = Callable[[Request], Awaitable[Response | Upgrade]]


async def serve_http(connection: Connection, handler: Handler) -> None:
    """Answer a connection's requests in order, until either side closes it."""
    timeout = HEAD_TIMEOUT
    try:
        while (outcome := await _Exchange(connection).run(handler, timeout)) is True:
            timeout = IDLE_TIMEOUT
        if outcome:
            await outcome.serve(connection)
        connection.close(CLOSE_TIMEOUT)
        await connection.wait_closed()
    except Exception:
        logger.exception("A connection from %s failed", connection.peer)
    finally:
        connection.abort()


class _Exchange:
    """One request and its response."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._h11 = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        self._head_only = False

    async def run(self, handler: Handler, idle_timeout: float) -> Upgrade | bool:
        """Wait for a request and answer it. Return an upgrade, or whether another may follow."""
        if not await self._receive(idle_timeout):
            return False
        try:
            response = await handler(await self._read_head())
        except Rejection as rejection:
            response = rejection.response
        except Exception:
            logger.exception("A request from %s failed", self.connection.peer)
            response = Response.text(HTTPStatus.INTERNAL_SERVER_ERROR, "See the gateway's log.")
        if surplus := self._h11.trailing_data[0]:  # the next request, or the new protocol's bytes
            self.connection.unread(surplus)
        if isinstance(response, Upgrade):
            self.connection.write([response.head])
            return response
        await self._respond(response)
        return self._h11.our_state is h11.DONE and not self.connection.transport.is_closing()

    async def _read_head(self) -> Request:
        head = await self._parse_head()
        self._head_only = head.method == b"HEAD"
        # h11 limits only a head that arrives in pieces.
        size = len(head.target) + sum(len(k) + len(v) + 4 for k, v in head.headers.raw_items())
        if size > MAX_HEAD_BYTES or len(head.headers) > MAX_HEADERS:
            raise Rejection(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, _HEAD_TOO_LARGE)
        try:
            request = Request(head, self.connection.peer)
        except InvalidHeaderValue as error:
            message = f"The header {error.name} has a control character."
            raise Rejection(HTTPStatus.BAD_REQUEST, message) from None
        if "Content-Length" in request.headers and "Transfer-Encoding" in request.headers:
            # A proxy might go by the other, and so let a request be smuggled.
            message = "Send Content-Length or Transfer-Encoding, not both."
            raise Rejection(HTTPStatus.BAD_REQUEST, message)
        if not request.has_body:
            self._h11.next_event()  # the end of the message
        return request

    async def _respond(self, response: Response) -> None:
        headers = [
            ("Date", formatdate(usegmt=True)),
            ("Content-Length", str(len(response.body))),
            *response.headers.items(),
        ]
        if self._h11.their_state in (h11.IDLE, h11.SEND_BODY, h11.ERROR):
            headers.append(("Connection", "close"))  # the rest of this request is not the next one
        status = HTTPStatus(response.status)
        head = h11.Response(status_code=status, headers=headers, reason=status.phrase)
        body = h11.Data(b"" if self._head_only else response.body)
        self.connection.write([self._h11.send(each) for each in (head, body, h11.EndOfMessage())])
        with anyio.move_on_after(RESPONSE_TIMEOUT):
            await self.connection.drain()
        if self.connection.behind:
            self.connection.abort()
        await anyio.lowlevel.checkpoint()  # a fast client must not keep the event loop to itself

    async def _parse_head(self) -> h11.Request:
        deadline = anyio.current_time() + HEAD_TIMEOUT
        try:
            while (event := self._h11.next_event()) is h11.NEED_DATA:
                if await self._receive(deadline - anyio.current_time()) is None:
                    message = f"A request's head may take {HEAD_TIMEOUT} s."
                    raise Rejection(HTTPStatus.REQUEST_TIMEOUT, message)
        except h11.RemoteProtocolError as error:
            status = error.error_status_hint
            if status == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
                raise Rejection(status, _HEAD_TOO_LARGE) from None
            cause = str(error).partition(":")[0]  # the rest quotes the line, credentials and all
            raise Rejection(status, f"This is not valid HTTP: {cause}.") from None
        assert isinstance(event, h11.Request)
        return event

    async def _receive(self, timeout: float) -> bytes | None:
        """Give h11 the client's next bytes, and return them: empty at EOF, or None if late."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                data = await self.connection.receive() or b""
            self._h11.receive_data(data)
            return data
        return None
