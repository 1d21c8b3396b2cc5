"""The listening socket: who gets in, and what becomes of them when the gateway stops."""

import hmac
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import anyio
from websockets import CloseCode, ConnectionClosed, Request, Response
from websockets.asyncio.server import ServerConnection, serve

from gateway import handshake, liveness
from gateway.conversation import Conversation
from gateway.handshake import Rejection
from gateway.methods import METHODS
from gateway.tls import tls_context
from sandbox.background import open_background
from sandbox.config import ConfigFile
from sandbox.server.core.runtime import Runtime
from schemas.errors import ConfigError

logger = logging.getLogger(__name__)

#: A frame up to this many times the limit is refused with an error, and the session lives on.
_OVERSIZE_TOLERANCE = 4
_GOODBYE_SECONDS = 1


class Server:
    def __init__(self, file: ConfigFile, token: str) -> None:
        self.runtime = Runtime(file)
        self._config = file.config.server
        self._tls = tls_context(file)
        self._token = token.encode()
        self._connections: dict[ServerConnection, anyio.CancelScope] = {}

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        """Yield the port. At the end, every session is cleaned up and then the backends."""
        config = self._config
        try:
            listener = await serve(
                self._converse,
                config.host,
                config.port,
                ssl=self._tls,
                process_request=self._route,
                select_subprotocol=handshake.select_subprotocol,
                max_size=config.max_frame_bytes * _OVERSIZE_TOLERANCE,
                max_queue=4,
                compression=None,
                ping_timeout=None,  # pings only keep proxies awake; see `liveness`
                close_timeout=_GOODBYE_SECONDS,
                server_header=None,
                backlog=4096,
                start_serving=False,
            )
        except OSError as error:
            raise ConfigError(
                f"Can't listen on {config.host}, port {config.port}: {error.strerror}. "
                "Choose another with --host or --port."
            ) from None
        async with self.runtime.running(), open_background() as background:
            background.start(self._drop_vanished_clients)
            await listener.start_serving()
            try:
                yield listener.sockets[0].getsockname()[1]
            finally:
                listener.close(close_connections=False)
                for scope in self._connections.values():
                    scope.cancel()
                with anyio.CancelScope(shield=True):
                    await listener.wait_closed()

    def _route(self, connection: ServerConnection, request: Request) -> Response | None:
        path, query = handshake.split_target(request.path)
        try:
            if path == "/healthz" or (path == "/readyz" and self.runtime.settled):
                return connection.respond(HTTPStatus.OK, "ok\n")
            if path == "/readyz":
                return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "warming up\n")
            if "Upgrade" not in request.headers:
                raise Rejection(HTTPStatus.UPGRADE_REQUIRED, "This is Towline. Open a WebSocket.")
            self._admit(request, query)
        except Rejection as rejection:
            logger.info("Refused %s: %s", connection.remote_address[0], rejection)
            return connection.respond(rejection.status, f"{rejection}\n")
        return None

    def _admit(self, request: Request, query: dict[str, str]) -> None:
        handshake.check_origin(request.headers, self._config.allowed_origins)
        token = handshake.presented_token(request.headers, query) or ""
        if not hmac.compare_digest(token.encode(errors="replace"), self._token):
            raise Rejection(
                HTTPStatus.UNAUTHORIZED,
                "Missing or wrong token. Send `Authorization: Bearer TOKEN` or ?token=TOKEN.",
            )
        handshake.wanted_max_frame(query)
        if len(self._connections) >= self._config.max_sessions:
            raise Rejection(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"All {self._config.max_sessions} sessions are in use (server.max_sessions).",
            )

    async def _converse(self, connection: ServerConnection) -> None:
        """Hold one session for as long as its socket is open."""
        assert connection.request
        max_frame = handshake.wanted_max_frame(handshake.split_target(connection.request.path)[1])
        socket = connection.transport.get_extra_info("socket")
        liveness.keep_probing(socket, self._config.dead_peer_timeout)

        async def send(frame: bytes) -> None:
            try:
                await connection.send(frame, text=True)
            except ConnectionClosed:
                scope.cancel()

        conversation = Conversation(self.runtime, METHODS, self._config, send, max_frame)
        self._connections[connection] = scope = anyio.CancelScope()
        try:
            with scope:
                async with conversation.running():
                    with suppress(ConnectionClosed):
                        while True:
                            await conversation.receive(await connection.recv(decode=False))
            # Closing waits for ever on a client that has stopped reading.
            with anyio.move_on_after(_GOODBYE_SECONDS):
                await connection.close(CloseCode.GOING_AWAY, "The gateway is stopping.")
        finally:
            connection.transport.abort()
            del self._connections[connection]

    async def _drop_vanished_clients(self) -> None:
        timeout = self._config.dead_peer_timeout
        while True:
            await anyio.sleep(timeout / 12)
            for connection in list(self._connections):
                socket = connection.transport.get_extra_info("socket")
                if socket and liveness.has_vanished(socket, timeout):
                    connection.transport.abort()
                await anyio.lowlevel.checkpoint()
