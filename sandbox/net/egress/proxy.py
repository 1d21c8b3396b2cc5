"""An HTTP proxy for one client connection. Its caller decides where requests may go."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream

from sandbox.net.egress import messages
from sandbox.net.egress.messages import Destination, Response
from sandbox.net.egress.streams import MAX_HEAD_BYTES, STREAM_ERRORS, HttpPeer, close_now, splice
from schemas.errors import InvalidParams, ToolError

Connect = Callable[[str, int], Awaitable[ByteStream]]
#: Sees the head of each request, and returns a response, or None to have the request forwarded.
Route = Callable[[Destination, h11.Request], Awaitable[Response | None]]

_PEER_ERRORS = (h11.ProtocolError, *STREAM_ERRORS)
_LINGER = 2  # seconds for a refused client to stop sending


async def serve_proxy(client: ByteStream, connect: Connect, route: Route | None = None) -> None:
    """Answer `client`'s requests until it has no more, then close it.

    Nothing that the client or a server does makes this raise. A `ToolError` from `connect(host,
    port)` becomes an HTTP error that carries its message. IPv6 hosts come without brackets.

    `route` also sees plain HTTP inside tunnels, which is how browsers open WebSockets. With it, the
    client must be the first to speak in a tunnel.
    """
    await ProxyConnection(client, connect, route).run()


class ProxyConnection:
    """A client's connection, and the one to the server of its last request (the origin)."""

    def __init__(self, client: ByteStream, connect: Connect, route: Route | None = None) -> None:
        self._client = HttpPeer(client, h11.SERVER)
        self._connect = connect
        self._route = route
        self._origin: HttpPeer | None = None
        self._destination: Destination | None = None
        #: The `http://host` of the tunnel whose requests are being routed, if there is one.
        self._tunnel_base = b""

    async def run(self) -> None:
        try:
            with suppress(*_PEER_ERRORS):
                await self._serve()
        finally:
            await self._drop_origin()
            await self._client.stream.aclose()

    async def _serve(self) -> None:
        request = None
        try:
            while request := await self._next_request():
                await self._handle(request)
                request = None
                if self._client.reusable:
                    self._client.http.start_next_cycle()
                elif self._client.http.our_state is not h11.IDLE:  # as it is in a new tunnel
                    return
        except ToolError as error:
            await self._respond(Response.for_error(error), request.method if request else b"")

    async def _handle(self, request: h11.Request) -> None:
        if request.method == b"CONNECT" and not self._tunnel_base:
            destination, outgoing = messages.tunnel_destination(request), None
        else:
            destination, outgoing = messages.rewrite_request(request, self._tunnel_base)
        if self._route and (response := await self._route(destination, request)):
            await self._respond(response, request.method)
        elif outgoing:
            await self._forward(destination, outgoing)
        else:
            await self._tunnel(destination, request)

    async def _drop_origin(self) -> None:
        origin, self._origin = self._origin, None
        if origin:
            await close_now(origin.stream)

    async def _next_request(self) -> h11.Request | None:
        """Wait for the client, and meanwhile let go of a server that hangs up."""

        async def watch(origin: HttpPeer) -> None:
            with suppress(*_PEER_ERRORS):
                await origin.read_ahead()
            await self._drop_origin()

        event: h11.Event | Exception
        async with anyio.create_task_group() as group:
            if self._origin:
                group.start_soon(watch, self._origin)
            try:
                event = await self._client.receive()
            except _PEER_ERRORS as error:
                event = error
            group.cancel_scope.cancel()
        if isinstance(event, h11.RemoteProtocolError):
            raise InvalidParams(
                f"That is not an HTTP request with a head under {MAX_HEAD_BYTES // 1024} KiB."
            )
        return event if isinstance(event, h11.Request) else None

    async def _open(self, destination: Destination) -> HttpPeer:
        await self._drop_origin()
        self._origin = HttpPeer(await self._connect(destination.host, destination.port), h11.CLIENT)
        self._destination = destination
        return self._origin

    async def _tunnel(self, destination: Destination, request: h11.Request) -> None:
        if not isinstance(await self._client.receive(), h11.EndOfMessage):
            raise InvalidParams("CONNECT takes no body.")
        origin = await self._open(destination)
        # Written by hand, as h11 would add headers about a body that a tunnel doesn't have.
        await self._client.stream.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        if self._route and not self._client.unread:
            await self._client.read_ahead()
        if self._route and (start := self._client.unread)[:1].isalpha():  # a method, so not TLS
            self._tunnel_base = b"http://" + request.target.removesuffix(b":80")
            self._client = HttpPeer(self._client.stream, h11.SERVER)
            self._client.http.receive_data(start)
        else:
            await self._carry_tunnel(destination, origin)

    async def _carry_tunnel(self, destination: Destination, origin: HttpPeer) -> None:
        """Carry what is not plain HTTP."""
        await self._splice(origin)

    async def _splice(self, origin: HttpPeer) -> None:
        for source, sink in (self._client, origin), (origin, self._client):
            if early := source.unread:
                await sink.stream.send(early)
        await splice(self._client.stream, origin.stream)

    async def _forward(self, destination: Destination, outgoing: h11.Request) -> None:
        reused = self._origin if destination == self._destination else None
        origin = reused or await self._open(destination)
        origin_failed = False
        # Both ways at once: a server may answer before it has read the body, or ask for it first.
        async with anyio.create_task_group() as group:
            group.start_soon(self._relay_request, outgoing, origin, group.cancel_scope)
            try:
                await self._relay_response(origin)
            except _PEER_ERRORS:
                origin_failed = True
            group.cancel_scope.cancel()

        if self._client.http.our_state is h11.SWITCHED_PROTOCOL:
            await self._splice(origin)
        elif origin.reusable and not origin.unread:
            origin.http.start_next_cycle()
        else:
            await self._drop_origin()
        # When a kept connection dies, ours ends unanswered too: clients know when to retry that.
        if origin_failed and not reused and self._client.http.our_state is h11.SEND_RESPONSE:
            raise ToolError(f"{destination.host}:{destination.port} did not answer in HTTP.")

    async def _relay_request(
        self, head: h11.Request, origin: HttpPeer, exchange: anyio.CancelScope
    ) -> None:
        """Pass the request on, then end the exchange if the client leaves."""
        event: h11.Event = head
        with suppress(*_PEER_ERRORS):
            while True:
                try:
                    await origin.send(event)
                except STREAM_ERRORS:
                    return  # its answer may say why it stopped reading
                if isinstance(event, h11.EndOfMessage):
                    break
                event = await self._client.receive()
            while await self._client.read_ahead():
                if len(self._client.unread) > MAX_HEAD_BYTES:
                    return  # pipelined requests wait their turn
        exchange.cancel()

    async def _relay_response(self, origin: HttpPeer) -> None:
        modern_client = self._client.http.their_http_version == b"1.1"
        while self._client.http.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            event = await origin.receive()
            if isinstance(event, h11.Response | h11.InformationalResponse):
                if modern_client or event.status_code >= 200:
                    await self._client.send(messages.rewrite_response(event))
            elif isinstance(event, h11.EndOfMessage) and not modern_client:
                await self._client.send(h11.EndOfMessage())  # HTTP/1.0 has no trailers
            else:
                await self._client.send(event)

    async def _respond(self, response: Response, method: bytes) -> None:
        await self._client.send(*response.events(method))
        # Closing on unread bytes resets the connection, and the client would lose the answer.
        with anyio.move_on_after(_LINGER):
            with suppress(NotImplementedError):  # TLS can't close one direction
                await self._client.stream.send_eof()
            async for _ in self._client.stream:
                pass
