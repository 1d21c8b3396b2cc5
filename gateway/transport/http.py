"""HTTP/1.1 on one connection: h11 reads each request, and a handler answers it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus
from http.client import responses
from typing import Any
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
#: Seconds for a request's body to arrive.
BODY_TIMEOUT = 60
#: Seconds for the client to take a response, or each piece of a streamed one.
RESPONSE_TIMEOUT = 60
#: Seconds for the client to close its side after we have closed ours.
CLOSE_TIMEOUT = 10

_HEAD_TOO_LARGE = f"A request's head may have {MAX_HEAD_BYTES} bytes and {MAX_HEADERS} headers."

#: A name and a value, as ASCII text or as bytes.
Header = tuple[Any, Any]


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
class StreamedResponse:
    """A handler's answer that is sent as it is produced.

    The response ends when `produce` returns. Until it has sent the head, it may raise Rejection.
    """

    produce: Callable[["Exchange"], Awaitable[None]]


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


class ClientGone(ConnectionError):
    """The client of a response has left, or has taken nothing for RESPONSE_TIMEOUT."""


class Request:
    """A request whose head has arrived. If its body goes unread, the connection closes after it."""

    def __init__(self, head: h11.Request, exchange: "Exchange") -> None:
        self.head = head
        self.method = head.method.decode()
        self.version = f"HTTP/{head.http_version.decode()}"
        self.path, _, query = head.target.decode().partition("?")
        #: A `+` stays one, as base64 tokens are pasted unescaped.
        self.query = dict(parse_qsl(query.replace("+", "%2B")))
        self.headers = Headers()
        for name, value in head.headers.raw_items():
            self.headers[name.decode()] = value.decode("latin-1")
        self.host = self.headers.get("Host", "")
        self.peer = exchange.connection.peer
        #: The body's length in bytes, or None if it comes in chunks.
        self.length = (
            None
            if "Transfer-Encoding" in self.headers
            else int(self.headers.get("Content-Length", "0"))
        )
        self.has_body = self.length != 0
        self._exchange = exchange

    def header_list(self, name: str) -> list[str]:
        """Return the comma-separated items of all headers with this name."""
        return [item.strip() for value in self.headers.get_all(name) for item in value.split(",")]

    async def read_body(self, max_bytes: int) -> bytes:
        """Return the body. Raises Rejection if it is too large, too slow or malformed."""
        body, deadline = bytearray(), anyio.current_time() + BODY_TIMEOUT
        while max(self.length or 0, len(body)) <= max_bytes:
            if not (piece := await self._exchange.read_piece(deadline)):
                return bytes(body)
            body += piece
        message = f"This request's body may have {max_bytes} bytes."
        raise Rejection(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


Answer = Response | StreamedResponse | Upgrade
Handler = Callable[[Request], Awaitable[Answer]]


async def serve_http(connection: Connection, handler: Handler) -> None:
    """Answer a connection's requests in order, until either side closes it."""
    timeout = HEAD_TIMEOUT
    try:
        while (outcome := await Exchange(connection).run(handler, timeout)) is True:
            timeout = IDLE_TIMEOUT
        if outcome:
            await outcome.serve(connection)
        connection.close(CLOSE_TIMEOUT)
        await connection.wait_closed()
    except Exception:
        logger.exception("A connection from %s failed", connection.peer)
    finally:
        connection.abort()


class Exchange:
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
            answer = await self._answer(handler)
            self._give_back_surplus()
            if isinstance(answer, Upgrade):
                self.connection.write([answer.head])
                return answer
            if answer:
                headers = [("Content-Length", str(len(answer.body))), *answer.headers.items()]
                head = self._head(answer.status, headers)
                await self._send(head, self._data(answer.body), h11.EndOfMessage())
        except ClientGone:
            return False
        return self._h11.our_state is h11.DONE and not self.connection.transport.is_closing()

    async def read_piece(self, deadline: float) -> bytes:
        """Return the next bytes of the request's body, which are empty at its end."""
        if self._h11.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        await anyio.lowlevel.checkpoint()  # one read may hold thousands of chunks
        if self._h11.their_state is not h11.SEND_BODY:
            return b""
        event = await self._next_event(deadline)
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def send_head(self, status: int, headers: Iterable[Header]) -> None:
        """Start a streamed response. Without a Content-Length it is sent in chunks.

        After status 101, the rest of `connection` is the caller's to read and write.
        """
        if status == HTTPStatus.SWITCHING_PROTOCOLS:
            self._give_back_surplus()
            await self._send(h11.InformationalResponse(status_code=status, headers=[*headers]))
        else:
            await self._send(self._head(status, headers))

    async def send_piece(self, data: bytes) -> None:
        """Send more of a streamed response, waiting for a slow client. May raise ClientGone."""
        await self._send(self._data(data))

    async def _answer(self, handler: Handler) -> Response | Upgrade | None:
        """Return what is still to be sent, which is nothing once a response has been streamed."""
        try:
            answer = await handler(await self._read_head())
            if not isinstance(answer, StreamedResponse):
                return answer
            await answer.produce(self)
            if self._h11.our_state is not h11.SWITCHED_PROTOCOL:
                await self._send(h11.EndOfMessage())
            return None
        except ClientGone:
            raise
        except Rejection as rejection:
            failure = rejection.response
        except Exception:
            logger.exception("A request from %s failed", self.connection.peer)
            failure = Response.text(HTTPStatus.INTERNAL_SERVER_ERROR, "See the gateway's log.")
        # Once the head has gone, only a body without its end can tell the client.
        return failure if self._h11.our_state in (h11.IDLE, h11.SEND_RESPONSE) else None

    async def _read_head(self) -> Request:
        head = await self._next_event(anyio.current_time() + HEAD_TIMEOUT)
        assert isinstance(head, h11.Request)
        self._head_only = head.method == b"HEAD"
        # h11 limits only a head that arrives in pieces.
        size = len(head.target) + sum(len(k) + len(v) + 4 for k, v in head.headers.raw_items())
        if size > MAX_HEAD_BYTES or len(head.headers) > MAX_HEADERS:
            raise Rejection(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, _HEAD_TOO_LARGE)
        try:
            request = Request(head, self)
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

    def _give_back_surplus(self) -> None:
        """Return what h11 has read of the next request, or of the new protocol."""
        if surplus := self._h11.trailing_data[0]:
            self.connection.unread(surplus)

    def _head(self, status: int, headers: Iterable[Header]) -> h11.Response:
        headers = [("Date", formatdate(usegmt=True)), *headers]
        if self._h11.their_state in (h11.IDLE, h11.SEND_BODY, h11.ERROR):
            headers.append(("Connection", "close"))  # the rest of this request is not the next one
        return h11.Response(status_code=status, headers=headers, reason=responses.get(status, ""))

    def _data(self, data: bytes) -> h11.Data | None:
        return h11.Data(data) if data and not self._head_only else None  # an empty chunk is the end

    async def _send(self, *events: h11.Event | None) -> None:
        if pieces := [data for event in events if event and (data := self._h11.send(event))]:
            self.connection.write(pieces)
        if self.connection.behind:
            with anyio.move_on_after(RESPONSE_TIMEOUT):
                await self.connection.drain()
        if self.connection.behind:
            self.connection.abort()
        await anyio.lowlevel.checkpoint()  # a fast client must not keep the event loop to itself
        if self.connection.transport.is_closing():
            raise ClientGone

    async def _next_event(self, deadline: float) -> object:
        try:
            while (event := self._h11.next_event()) is h11.NEED_DATA:
                if await self._receive(deadline - anyio.current_time()) is None:
                    message = f"A head may take {HEAD_TIMEOUT} s, and a body {BODY_TIMEOUT} s."
                    raise Rejection(HTTPStatus.REQUEST_TIMEOUT, message)
        except h11.RemoteProtocolError as error:
            status = error.error_status_hint
            if status == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
                raise Rejection(status, _HEAD_TOO_LARGE) from None
            cause = str(error).partition(":")[0]  # the rest quotes the line, credentials and all
            raise Rejection(status, f"This is not valid HTTP: {cause}.") from None
        return event

    async def _receive(self, timeout: float) -> bytes | None:
        """Give h11 the client's next bytes, and return them: empty at EOF, or None if late."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                data = await self.connection.receive() or b""
            self._h11.receive_data(data)
            return data
        return None
