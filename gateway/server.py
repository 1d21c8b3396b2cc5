"""The listening socket: routing requests, watching over sockets, and stopping in good order."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from http import HTTPStatus
from typing import cast
from weakref import WeakKeyDictionary

import anyio
from websockets import CloseCode, Request, Response, Subprotocol
from websockets.asyncio.server import Server as Listener
from websockets.asyncio.server import ServerConnection, serve

from gateway.auth.admission import Admission, admit, authenticate
from gateway.console import console_response
from gateway.sessions import sweeps
from gateway.sessions.lifecycle import serve_socket
from gateway.state import GatewayState
from gateway.telemetry import metrics
from gateway.transport import handshake, liveness
from gateway.transport.handshake import Rejection
from gateway.transport.tls import tls_context
from gateway.transport.websocket import GOODBYE_SECONDS, WebSocket
from sandbox.concurrency.background import open_background
from sandbox.config import ConfigFile
from schemas.closing import STOPPING
from schemas.errors import ConfigError

logger = logging.getLogger(__name__)

#: A frame up to this many times the limit is refused with an error, and the session lives on.
_OVERSIZE_TOLERANCE = 4
_RETRYABLE = (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS)


class Server:
    def __init__(self, file: ConfigFile, token: str) -> None:
        self.state = GatewayState(file, token)
        self._config = file.config.server
        self._tls = tls_context(file)
        self._admitted: WeakKeyDictionary[ServerConnection, Admission] = WeakKeyDictionary()
        self._put_off: WeakKeyDictionary[ServerConnection, Rejection] = WeakKeyDictionary()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        """Yield the port. At the end, every session is cleaned up and then the backends."""
        state = self.state
        listener = await self._bind()
        async with (
            state.audit.writing() if state.audit else nullcontext(),
            state.runtime.running(),
            open_background() as background,
        ):
            background.keep_running(
                sweeps.drop_vanished_clients,
                lambda: listener.connections,
                self._config.dead_peer_timeout,
            )
            background.keep_running(sweeps.end_expired_sessions, state)
            await listener.start_serving()
            try:
                yield listener.sockets[0].getsockname()[1]
            finally:
                state.draining = True
                listener.close(close_connections=False)
                for live in state.sessions:
                    live.hang_up(CloseCode.GOING_AWAY, STOPPING)
                with anyio.CancelScope(shield=True):
                    while state.sessions:  # noqa: ASYNC110 (once, and simplest)
                        await anyio.sleep(0.01)

    async def drain(self) -> None:
        """Turn readiness off, take no new work, and give running calls time to finish."""
        self.state.draining = True
        with anyio.move_on_after(self._config.drain_timeout):
            while any(live.busy for live in self.state.sessions):  # noqa: ASYNC110
                await anyio.sleep(0.02)

    async def _bind(self) -> Listener:
        config = self._config
        try:
            return await serve(
                self._serve,
                config.host,
                config.port,
                ssl=self._tls,
                create_connection=WebSocket,
                process_request=self._route,
                select_subprotocol=self._select_subprotocol,
                max_size=config.max_frame_bytes * _OVERSIZE_TOLERANCE,
                compression=None,
                # Pings keep proxies awake, and make their kernels try the client; see `proxied`.
                ping_interval=min(20, config.dead_peer_timeout / 3),
                ping_timeout=None,
                close_timeout=GOODBYE_SECONDS,
                server_header=None,
                backlog=4096,
                start_serving=False,
            )
        except OSError as error:
            raise ConfigError(
                f"Can't listen on {config.host}, port {config.port}: {error.strerror}. "
                "Choose another with --host or --port."
            ) from None

    async def _route(self, connection: ServerConnection, request: Request) -> Response | None:
        path, query = handshake.split_target(request.path)
        peer = cast(WebSocket, connection).peer
        try:
            if "Upgrade" in request.headers:
                self._admitted[connection] = await admit(self.state, peer, request.headers, query)
                return None
            return await self._answer_http(connection, request, path, query)
        except Rejection as rejection:
            logger.info("Refused %s: %s", peer, rejection)
            self.state.metrics.rejections.labels(rejection.status.value).inc()
            response = connection.respond(rejection.status, f"{rejection}\n")
            if rejection.status in _RETRYABLE:
                if handshake.BUSY_SUBPROTOCOL in handshake.offered_subprotocols(request.headers):
                    self._put_off[connection] = rejection
                    return None
                response.headers["Retry-After"] = "1"
            return response

    def _select_subprotocol(
        self, connection: ServerConnection, offers: Sequence[Subprotocol]
    ) -> Subprotocol | None:
        if connection in self._put_off:
            return handshake.BUSY_SUBPROTOCOL
        return handshake.SUBPROTOCOL if handshake.SUBPROTOCOL in offers else None

    async def _answer_http(
        self, connection: ServerConnection, request: Request, path: str, query: dict[str, str]
    ) -> Response:
        state = self.state
        if path == "/readyz" and (state.draining or not state.runtime.settled):
            reason = "stopping" if state.draining else "warming up"
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{reason}\n")
        if path in ("/healthz", "/readyz"):
            return connection.respond(HTTPStatus.OK, "ok\n")
        if path == "/metrics":
            token = handshake.presented_token(request.headers, query)
            peer = cast(WebSocket, connection).peer
            if (await authenticate(state, peer, request.headers, token or "")).is_ticket:
                raise Rejection(HTTPStatus.FORBIDDEN, "Metrics need a token, not a ticket.")
            response = connection.respond(HTTPStatus.OK, state.metrics.render())
            del response.headers["Content-Type"]
            response.headers["Content-Type"] = metrics.CONTENT_TYPE
            return response
        return console_response(path) or connection.respond(HTTPStatus.NOT_FOUND, "Not found\n")

    async def _serve(self, connection: ServerConnection) -> None:
        if rejection := self._put_off.pop(connection, None):
            await cast(WebSocket, connection).say_goodbye(4000 + rejection.status, str(rejection))
            return
        if not connection.transport.is_closing():
            socket = connection.transport.get_extra_info("socket")
            liveness.keep_probing(socket, self._config.dead_peer_timeout)
        await serve_socket(self.state, cast(WebSocket, connection), self._admitted.pop(connection))
