"""Relaying one request for a preview into its box, and the answer back."""

from contextlib import suppress
from http import HTTPStatus

import anyio
import h11
from anyio.abc import ByteStream

from gateway.client.liveness import keep_probing
from gateway.ports.headers import headers_for_visitor, request_for_app
from gateway.ports.previews import Preview, Previews
from gateway.transport.connection import Connection
from gateway.transport.http import (
    BODY_TIMEOUT,
    RESPONSE_TIMEOUT,
    ClientGone,
    Exchange,
    Rejection,
    Request,
)
from sandbox.boxes.link import Channel
from sandbox.net.egress.streams import STREAM_ERRORS, HttpPeer, splice
from schemas.errors import ToolError


async def relay(previews: Previews, request: Request, exchange: Exchange) -> None:
    """Answer a request whose host has the form of a preview's."""
    preview = previews.find(request.host)
    if preview is None:
        raise Rejection(HTTPStatus.NOT_FOUND, "This preview has ended, or there never was one.")
    if not request.path.startswith("/") or request.method == "CONNECT":
        raise Rejection(HTTPStatus.BAD_REQUEST, "A preview is not a proxy.")
    head = request_for_app(request, preview, previews)
    # Or a visitor who vanished from a quiet stream or WebSocket would hold a place for good.
    transport = exchange.connection.transport
    if not transport.is_closing() and (socket := transport.get_extra_info("socket")):
        keep_probing(socket, RESPONSE_TIMEOUT)
    with previews.connection_to(preview.live), anyio.CancelScope() as scope:
        preview.scopes.add(scope)
        try:
            # The app may close an idle connection just as we use it, so a request that can't be
            # repeated gets a new one.
            if request.method in ("GET", "HEAD") and not request.has_body:
                if channel := preview.idle.take():
                    with suppress(_NoAnswer):
                        await _Relay(previews, preview, request, exchange, channel).run(head)
                        return
            else:
                preview.idle.close()
            channel = await preview.live.session.box.connect(preview.port)
            await _Relay(previews, preview, request, exchange, channel).run(head)
        except ToolError as error:
            message = f"Nothing answers on port {preview.port} of the box: {error}"
            raise Rejection(HTTPStatus.BAD_GATEWAY, message) from None
        finally:
            preview.scopes.remove(scope)
    if scope.cancelled_caught:
        raise ClientGone  # so that a response which was cut short doesn't look whole


class _NoAnswer(Rejection):
    """The app's connection failed before anything was passed on to the visitor."""


class _Relay:
    """A visitor's request, and a connection to the app that is to answer it."""

    def __init__(
        self,
        previews: Previews,
        preview: Preview,
        request: Request,
        exchange: Exchange,
        app: Channel,
    ) -> None:
        self._previews = previews
        self._preview = preview
        self._request = request
        self._exchange = exchange
        self._channel = app
        self._app = HttpPeer(app, h11.CLIENT)
        #: What to raise unless the whole response is relayed.
        self._failure: Exception | None = ClientGone()
        self._has_answered = False

    async def run(self, head: h11.Request) -> None:
        """Relay the exchange. Then close the connection, or keep it for the next request."""
        preview = self._preview
        try:
            await self._relay(head)
        except BaseException:
            self._channel.close()
            raise
        # A careless app leaves a request's body unread, or sends a body for HEAD. Either would be
        # taken for a part of the next exchange, which may be another visitor's.
        is_plain = self._request.method == "GET" and not self._request.has_body
        # Another request may be waiting for a server that takes one connection at a time.
        if is_plain and self._app.reusable and not self._app.unread and len(preview.scopes) == 1:
            preview.idle.keep(self._channel)
        else:
            self._channel.close()

    async def _relay(self, head: h11.Request) -> None:
        async with anyio.create_task_group() as tasks:
            try:
                await self._app.send(head)  # first: h11 refuses it once the app has hung up
                # Both ways at once: an app may answer before it has read the body.
                tasks.start_soon(self._send_body, tasks.cancel_scope)
                await self._relay_response()
                self._failure = None
            except ClientGone:
                pass
            except (h11.ProtocolError, *STREAM_ERRORS):
                message = f"The server on port {self._preview.port} gave no whole HTTP response."
                kind = Rejection if self._has_answered else _NoAnswer
                self._failure = kind(HTTPStatus.BAD_GATEWAY, message)
            tasks.cancel_scope.cancel()
        if self._failure:
            raise self._failure
        if self._app.http.their_state is h11.SWITCHED_PROTOCOL:
            self._exchange.connection.write([self._app.unread])
            await splice(_ConnectionStream(self._exchange.connection), self._app.stream)

    async def _send_body(self, scope: anyio.CancelScope) -> None:
        """Pass the request's body on, then end the exchange if the visitor leaves."""
        try:
            with suppress(anyio.BrokenResourceError):  # the app's answer may say why
                while self._request.has_body and (
                    piece := await self._exchange.read_piece(anyio.current_time() + BODY_TIMEOUT)
                ):
                    await self._app.send(h11.Data(piece))
                await self._app.send(h11.EndOfMessage())
            await self._exchange.connection.wait_for_eof()
        except (Rejection, ClientGone) as failure:
            self._failure = failure
        scope.cancel()

    async def _relay_response(self) -> None:
        while self._app.http.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY, h11.IDLE):
            event = await self._app.receive()
            if isinstance(event, h11.Data):
                await self._exchange.send_piece(event.data)
            elif isinstance(event, h11.Response | h11.InformationalResponse):
                # Other interim responses, such as early hints, can be done without.
                if event.status_code >= 200 or event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                    exposed = self._previews.of(self._preview.live)
                    headers = headers_for_visitor(event, self._request, exposed)
                    self._has_answered = True
                    await self._exchange.send_head(event.status_code, headers)
            elif isinstance(event, h11.ConnectionClosed):
                raise anyio.BrokenResourceError


class _ConnectionStream(ByteStream):
    """A visitor's connection after an upgrade. The listener closes it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if data := await self._connection.receive():
            return data
        raise anyio.BrokenResourceError  # no protocol that upgrades HTTP closes one direction

    async def send(self, item: bytes) -> None:
        self._connection.write([item])
        await self._connection.drain()

    async def send_eof(self) -> None:
        self._connection.close(BODY_TIMEOUT)

    async def aclose(self) -> None:
        self._connection.abort()
