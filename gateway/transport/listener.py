"""The listening socket, which gives each new connection a task that speaks HTTP."""

import asyncio
import ssl

from gateway.transport import http
from gateway.transport.connection import Connection
from schemas.errors import ConfigError

_BACKLOG = 4096


class Listener:
    """A server socket. It binds before it starts, to report a port in use before any warm-up."""

    _server: asyncio.Server

    def __init__(self, handler: http.Handler) -> None:
        self._handler = handler
        self._tasks: set[asyncio.Task[None]] = set()

    async def bind(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        try:
            self._server = await asyncio.get_running_loop().create_server(
                lambda: Connection(self._serve),
                host,
                port,
                backlog=_BACKLOG,
                ssl=tls,
                ssl_handshake_timeout=http.HEAD_TIMEOUT if tls else None,
                ssl_shutdown_timeout=http.CLOSE_TIMEOUT if tls else None,
                start_serving=False,
            )
        except OSError as error:
            raise ConfigError(
                f"Can't listen on {host}, port {port}: {error.strerror}. "
                "Choose another with --host or --port."
            ) from None

    async def start(self) -> int:
        """Accept connections, and return the port."""
        await self._server.start_serving()
        return int(self._server.sockets[0].getsockname()[1])

    def stop_accepting(self) -> None:
        self._server.close()

    async def close_connections(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _serve(self, connection: Connection) -> None:
        if self._server.is_serving():
            # Outside any task group, so that only an orderly stop ends a session.
            task = asyncio.create_task(http.serve_http(connection, self._handler))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:  # its TLS handshake outlasted the listener
            connection.abort()
