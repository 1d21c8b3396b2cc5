"""What each request gets: a session's socket, MCP, a preview, health, metrics or the console."""

import logging
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from gateway.auth.admission import StorageRejection, admit, authenticate
from gateway.console import console_file
from gateway.mcp.endpoint import McpEndpoint
from gateway.ports.relay import relay
from gateway.state import GatewayState
from gateway.telemetry import metrics
from gateway.transport import dead_peers, handshake
from gateway.transport.handshake import Handshake
from gateway.transport.http import Answer, Rejection, Request, Response, StreamedResponse
from gateway.transport.websocket import WebSocket
from schemas.errors import Unavailable

logger = logging.getLogger(__name__)

_RETRYABLE = (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS)
#: A page sees no HTTP status, and would go on trying to resume a session that has gone.
_TOLD_TO_PAGES = (*_RETRYABLE, HTTPStatus.GONE, HTTPStatus.MISDIRECTED_REQUEST)


async def route(state: GatewayState, mcp: McpEndpoint, request: Request) -> Answer:
    """Answer a request. A WebSocket may be opened on any path."""
    if state.previews.label_in(request.host):
        return StreamedResponse(partial(relay, state.previews, request))
    opening = None
    try:
        pages = *request.headers.get_all("Origin"), *request.headers.get_all("Referer")
        if any(map(state.previews.label_in, pages)):  # an agent wrote that page
            raise Rejection(HTTPStatus.FORBIDDEN, "A preview may not reach the gateway.")
        if not handshake.wants_websocket(request):
            is_mcp = request.path in ("/mcp", "/mcp/")
            return await (mcp.answer(request) if is_mcp else _answer(state, request))
        opening = Handshake(request)  # first, so that a faulty one spends no ticket
        proxy_socket = dead_peers.proxy_socket(request.headers)
        serve = partial(state.dead_peers.watch, await admit(state, request), proxy_socket)
        return opening.accept(handshake.SUBPROTOCOL, state.config, serve)
    except Rejection as rejection:
        logger.info("Refused %s: %s", request.peer, rejection)
        state.metrics.rejections.labels(int(rejection.status)).inc()
        tell_page = rejection.status in _TOLD_TO_PAGES or isinstance(rejection, StorageRejection)
        if tell_page and opening and handshake.BUSY_SUBPROTOCOL in opening.subprotocols:
            close = partial(WebSocket.close, code=4000 + rejection.status, reason=str(rejection))
            return opening.accept(handshake.BUSY_SUBPROTOCOL, state.config, close)
        if rejection.status in _RETRYABLE:
            rejection.response.headers["Retry-After"] = "1"
        return rejection.response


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
    previews = None
    with suppress(Unavailable):
        previews = state.previews.url_pattern(request.host)
    if file := console_file(request.path, previews):
        return Response(HTTPStatus.OK, *file)
    return Response.text(HTTPStatus.NOT_FOUND, "Not found")
