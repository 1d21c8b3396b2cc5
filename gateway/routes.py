"""What each request gets: a session's socket, health, metrics or a file of the console."""

import logging
from http import HTTPStatus

from gateway.auth.admission import admit, authenticate
from gateway.console import console_file
from gateway.sessions.lifecycle import serve_socket
from gateway.state import GatewayState
from gateway.telemetry import metrics
from gateway.transport import handshake
from gateway.transport.handshake import Handshake
from gateway.transport.http import Rejection, Request, Response

logger = logging.getLogger(__name__)

_RETRYABLE = (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS)


async def route(state: GatewayState, request: Request) -> Response | None:
    """Answer a request. A WebSocket, on any path, is served to its end, and gives None."""
    upgrade = None
    try:
        if not handshake.wants_websocket(request):
            return await _answer(state, request)
        await request.read_body(max_bytes=0)
        upgrade = Handshake(request, state.config)  # first, so that a faulty one spends no ticket
        async with admit(state, request) as admission:
            socket = upgrade.accept(handshake.SUBPROTOCOL)
            with state.dead_peers.watching(socket.connection, request.headers):
                await serve_socket(state, socket, admission)
    except Rejection as rejection:
        logger.info("Refused %s: %s", request.peer, rejection)
        state.metrics.rejections.labels(int(rejection.status)).inc()
        if rejection.status not in _RETRYABLE:
            raise
        if not (upgrade and handshake.BUSY_SUBPROTOCOL in upgrade.subprotocols):
            rejection.response.headers["Retry-After"] = "1"
            raise
        socket = upgrade.accept(handshake.BUSY_SUBPROTOCOL)
        await socket.close(4000 + rejection.status, str(rejection))
    return None


async def _answer(state: GatewayState, request: Request) -> Response:
    if request.method not in ("GET", "HEAD"):
        raise Rejection(HTTPStatus.METHOD_NOT_ALLOWED, "Use GET or HEAD.", {"Allow": "GET, HEAD"})
    match request.path:
        case "/readyz" if state.draining:
            return Response.text(HTTPStatus.SERVICE_UNAVAILABLE, "stopping")
        case "/readyz" if not state.runtime.settled:
            return Response.text(HTTPStatus.SERVICE_UNAVAILABLE, "warming up")
        case "/healthz" | "/readyz":
            return Response.text(HTTPStatus.OK, "ok")
        case "/metrics":
            if (await authenticate(state, request)).is_ticket:
                raise Rejection(HTTPStatus.FORBIDDEN, "Metrics need a token, not a ticket.")
            body = state.metrics.render().encode()
            return Response(HTTPStatus.OK, body, {"Content-Type": metrics.CONTENT_TYPE})
    if file := console_file(request.path):
        return Response(HTTPStatus.OK, *file)
    return Response.text(HTTPStatus.NOT_FOUND, "Not found")
