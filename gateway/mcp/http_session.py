"""A session that is reached by HTTP requests, and held open between them."""

import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus

import anyio
from mcp.server.streamable_http import StreamableHTTPServerTransport
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from gateway.auth.credentials import Grant
from gateway.mcp.server import Bridge
from gateway.rpc.jsonrpc import count_values
from gateway.transport.asgi import Application, run_application
from gateway.transport.http import Exchange, Rejection, Request
from gateway.transport.pipe import Pipe
from gateway.transport.websocket import ClientHandler
from sandbox.concurrency.notifier import Notifier
from schemas.config import ServerConfig

#: Seconds for the calls of a session that has ended to tell their hosts why.
_LAST_WORDS = 1


class HttpSession:
    """A bridge to one session, and the SDK's transport in front of it.

    Args:
        id: Its `Mcp-Session-Id`. None for a session that the URL names, which needs no handshake.
    """

    _application: Application

    def __init__(self, id: str | None, grant: Grant, peer: str, limits: ServerConfig) -> None:
        self.grant = grant
        #: Whether it takes no more requests.
        self.ending = False
        self._id, self._limits = id, limits
        self._pipe = Pipe(peer)
        self._ready, self._cleaned_up = anyio.Event(), anyio.Event()
        self._requests = self._bytes = 0
        self._request_ended = Notifier()
        self._idle = anyio.CancelScope(deadline=anyio.current_time() + limits.mcp_idle_timeout)

    async def run(self, serve: ClientHandler, *, is_new: bool) -> None:
        """Hold the session until it ends. `serve` is what admission gave."""
        bridge = Bridge(self._pipe, may_reset=is_new, announce=is_new)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._serve, serve)
            tasks.start_soon(self._pipe.dispatcher.read)
            async with bridge.running(), self._transport(bridge) as self._application:
                self._ready.set()
                with self._idle:
                    await self._cleaned_up.wait()
                await self.end()
                bridge.end_subscriptions()
                with anyio.move_on_after(_LAST_WORDS):
                    while self._bytes:  # all requests but a GET, which ends with the transport
                        await self._request_ended.wait()

    async def end(self) -> None:
        """End the session, and wait for its cleanup."""
        self.ending = True
        self._pipe.leave()
        await self._cleaned_up.wait()

    async def answer(
        self, request: Request, body: bytes | None, headers: Mapping[str, str], exchange: Exchange
    ) -> int:
        """Stream the response to a request, and return its status. None is a body still unread."""
        limits = self._limits
        size = limits.max_frame_bytes if request.length is None else request.length
        if self._requests >= limits.max_calls_in_flight or (
            self._bytes and self._bytes + size > limits.max_bytes_in_flight
        ):
            raise Rejection(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"A session may have {limits.max_calls_in_flight} requests in flight, of "
                f"{limits.max_bytes_in_flight} bytes in all (server.max_calls_in_flight, "
                "max_bytes_in_flight).",
            )
        self._count(1, size)
        try:
            if body is None:
                body = await request.read_body(limits.max_frame_bytes)
            if count_values(body, limits.max_frame_values) > limits.max_frame_values:
                raise Rejection(
                    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                    f"A request may hold {limits.max_frame_values} JSON values "
                    "(server.max_frame_values).",
                )
            await self._ready.wait()
            if self.ending:
                raise Rejection(HTTPStatus.NOT_FOUND, "The session has ended.")
            return await run_application(self._application, request, body, exchange, headers)
        finally:
            self._count(-1, -size)

    def _count(self, requests: int, size: int) -> None:
        self._requests += requests
        self._bytes += size
        self._request_ended.notify()
        timeout = math.inf if self._requests else self._limits.mcp_idle_timeout
        self._idle.deadline = anyio.current_time() + timeout

    async def _serve(self, serve: ClientHandler) -> None:
        try:
            await serve(self._pipe)
        finally:
            self.ending = True
            self._cleaned_up.set()

    @asynccontextmanager
    async def _transport(self, bridge: Bridge) -> AsyncIterator[Application]:
        if self._id is None:
            manager = StreamableHTTPSessionManager(
                bridge.server, stateless=True, max_request_body_size=self._limits.max_frame_bytes
            )
            async with manager.run():
                yield manager.handle_request
            return
        transport = StreamableHTTPServerTransport(self._id)
        async with transport.connect() as streams, anyio.create_task_group() as tasks:
            tasks.start_soon(bridge.serve, *streams)
            yield transport.handle_request
            await transport.terminate()
            tasks.cancel_scope.cancel()
