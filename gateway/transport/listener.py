"""The listening socket, which gives each new connection a task that speaks HTTP."""

import asyncio
import ssl

from gateway.transport import http
from gateway.transport.connection import Connection
from sandbox.concurrency.background import Background
from schemas.errors import ConfigError

_BACKLOG = 4096


class Listener:
    """It binds before it accepts, so that a port in use is reported before anything warms up."""

    _server: asyncio.Server
    _tasks: Background

    def __init__(self, handler: http.Handler) -> None:
        self._handler = handler

    async def bind(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        try:
            self._server = await asyncio.get_running_loop().create_server(
                lambda: Connection(self._serve),
                host,
                port,
                backlog=_BACKLOG,
                ssl=tls,
                ssl_handshake_timeout=http.HEAD_TIMEOUT if tls else None,
                ssl_shutdown_timeout=http.BODY_TIMEOUT if tls else None,
                start_serving=False,
            )
        except OSError as error:
            raise ConfigError(
                f"Can't listen on {host}, port {port}: {error.strerror}. "
                "Choose another with --host or --port."
            ) from None

    async def start(self, tasks: Background) -> int:
        """Accept connections, and return the port. Cancelling `tasks` ends the connections."""
        self._tasks = tasks
        await self._server.start_serving()
        return int(self._server.sockets[0].getsockname()[1])

    def close(self) -> None:
        """Stop accepting. Open connections carry on."""
        self._server.close()

    def _serve(self, connection: Connection) -> None:
        if self._server.is_serving():
            self._tasks.start(http.serve_http, connection, self._handler)
        else:  # its TLS handshake outlasted the listener
            connection.abort()
