"""Admission: whether a request may open a session, join one, reach its ports or resume its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from gateway.auth.credentials import MAX_LABEL_CHARS, Grant
from gateway.ports.forward import serve_forward
from gateway.rpc.methods import METHODS
from gateway.sessions.lifecycle import serve_guest, serve_owner
from gateway.sessions.live import LiveSession
from gateway.state import GatewayState
from gateway.transport import handshake
from gateway.transport.http import Rejection, Request
from gateway.transport.websocket import ClientHandler, ClientSocket, SocketHandler
from sandbox.boxes.options import QUERY_OPTIONS, BoxOptions
from schemas.errors import ToolError

MAX_GUESTS = 64


async def admit(state: GatewayState, request: Request) -> SocketHandler:
    """Return a handler for the request's socket, or raise Rejection.

    Only success spends a ticket. A new session holds its place in `state.places` from now,
    so the handler must be run.
    """
    query = request.query
    handshake.check_origin(request, state.config.allowed_origins)
    check_replica(state, request)
    if "received" in query:
        secret = handshake.presented_token(request)
        received = handshake.whole_number(query, "received", at_least=0)
        live = await state.guesses.look_up(request, secret, state.find_resumable)
        return _resume(live, received)
    grant = await authenticate(state, request)
    return _forward(state, grant, query) if "port" in query else enter(state, request, grant)


def check_replica(state: GatewayState, request: Request) -> None:
    if request.query.get("replica", state.config.replica) != state.config.replica:
        raise Rejection(
            HTTPStatus.MISDIRECTED_REQUEST,
            "This is another replica. Its own has gone, or `replica` isn't routed by.",
        )


def enter(state: GatewayState, request: Request, grant: Grant) -> ClientHandler:
    """Do the rest of `admit` for an authenticated request: open a session, or join one."""
    query, grant = request.query, replace(grant, gateway_host=request.host)
    joins = grant.views or "session" in query
    handler = _join(state, grant, query) if joins else _open(state, grant, query)
    state.credentials.spend(handshake.presented_token(request), grant)
    return handler


async def authenticate(
    state: GatewayState, request: Request, find: Callable[[str], Grant | None] | None = None
) -> Grant:
    """Return what the request's token or ticket allows, or raise Rejection."""
    secret = handshake.presented_token(request)
    if grant := await state.guesses.look_up(request, secret, find or state.credentials.find):
        return grant
    raise Rejection(
        HTTPStatus.UNAUTHORIZED,
        "The token is missing or wrong, or the ticket is spent or expired. "
        "Send `Authorization: Bearer TOKEN` or ?token=TOKEN.",
    )


def _open(state: GatewayState, grant: Grant, query: dict[str, str]) -> ClientHandler:
    config = state.config
    if state.draining:
        raise Rejection(HTTPStatus.SERVICE_UNAVAILABLE, "The gateway is stopping.")
    if state.places.total() >= config.max_sessions:
        raise Rejection(
            HTTPStatus.SERVICE_UNAVAILABLE,
            f"All {config.max_sessions} sessions are in use (server.max_sessions).",
        )
    if grant.max_sessions and state.places[grant.token] >= grant.max_sessions:
        raise Rejection(
            HTTPStatus.TOO_MANY_REQUESTS,
            f"This token has all of its {grant.max_sessions} sessions open (max_sessions).",
        )
    linger = min(handshake.seconds(query, "linger"), config.max_linger)
    label = grant.label or query.get("label", "")[:MAX_LABEL_CHARS] or None
    max_frame = handshake.wanted_max_frame(query)
    grant = _with_box_options(grant, query)
    state.places[grant.token] += 1

    async def serve(socket: ClientSocket) -> None:
        try:
            await serve_owner(state, grant, max_frame, linger, label, socket)
        finally:
            state.places[grant.token] -= 1

    return serve


def _with_box_options(grant: Grant, query: dict[str, str]) -> Grant:
    """Add what the URL chooses for the session's box."""
    wanted = {name: query[name] for name in QUERY_OPTIONS if name in query}
    if not wanted:
        return grant
    try:
        return replace(grant, box_options=grant.box_options.merge(BoxOptions.parse(wanted)))
    except ToolError as error:
        raise Rejection(HTTPStatus.BAD_REQUEST, str(error)) from None


def _find_session(state: GatewayState, grant: Grant, query: dict[str, str]) -> LiveSession:
    live = state.find_session(query.get("session") or grant.views or "")
    if live is None or not (grant.reaches(live.grant) or grant.views == live.session.id):
        raise Rejection(HTTPStatus.NOT_FOUND, "This credential reaches no session with that id.")
    return live


def _forward(state: GatewayState, grant: Grant, query: dict[str, str]) -> SocketHandler:
    live = _find_session(state, grant, query)
    if not grant.allows(METHODS["port:expose"]):
        raise Rejection(HTTPStatus.FORBIDDEN, "Forwarding needs the right to call port:expose.")
    if (port := handshake.whole_number(query, "port", at_least=1)) > 65535:
        raise Rejection(HTTPStatus.BAD_REQUEST, "port must be at most 65535.")
    return partial(serve_forward, state.previews, live, port)


def _join(state: GatewayState, grant: Grant, query: dict[str, str]) -> ClientHandler:
    live = _find_session(state, grant, query)
    if len(live.participants) > MAX_GUESTS:
        raise Rejection(HTTPStatus.TOO_MANY_REQUESTS, f"{MAX_GUESTS} sockets have joined already.")
    return partial(serve_guest, state, grant, handshake.wanted_max_frame(query), live)


def _resume(live: LiveSession | None, received: int) -> SocketHandler:
    if live is None or live.resumable is None:
        raise Rejection(
            HTTPStatus.GONE, "The session has ended, or the token given is not its resume_key."
        )
    if not live.resumable.replay.can_resume_from(received):
        raise Rejection(
            HTTPStatus.CONFLICT,
            "`received` must be the number of frames received, on all of the session's sockets.",
        )
    return partial(live.resumable.carry, received=received)
