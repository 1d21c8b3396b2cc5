"""Admission: whether a request may open a session, join one, reach its ports or resume its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus

import anyio
from websockets import CloseCode

from gateway.auth.credentials import MAX_LABEL_CHARS, Grant
from gateway.ports.forward import serve_forward
from gateway.rpc.methods import METHODS
from gateway.sessions.lifecycle import serve_guest, serve_owner
from gateway.sessions.live import LiveSession
from gateway.state import GatewayState
from gateway.telemetry.redaction import redact
from gateway.transport import handshake
from gateway.transport.http import Rejection, Request
from gateway.transport.resumable import ResumableLine
from gateway.transport.websocket import ClientHandler, ClientSocket, SocketHandler
from sandbox.boxes.checkpoints import WorkspaceBusy
from sandbox.boxes.options import QUERY_OPTIONS, BoxOptions
from schemas.errors import InvalidParams, NotPermitted, ToolError

MAX_GUESTS = 64
#: Seconds to wait for a workspace whose holder is not among this gateway's sessions.
_HOLDER_TIMEOUT = 1
_STATUSES = {InvalidParams.code: HTTPStatus.NOT_FOUND, NotPermitted.code: HTTPStatus.FORBIDDEN}


class StorageRejection(Rejection):
    """A good credential was refused the checkpoint or the workspace that it asked for."""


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
        line = await state.guesses.look_up(request, secret, state.find_resumable)
        return _resume(line, received)
    grant = await authenticate(state, request)
    return _forward(state, grant, query) if "port" in query else await enter(state, request, grant)


def check_replica(state: GatewayState, request: Request) -> None:
    if request.query.get("replica", state.config.replica) != state.config.replica:
        raise Rejection(
            HTTPStatus.MISDIRECTED_REQUEST,
            "This is another replica. Its own has gone, or `replica` isn't routed by.",
        )


async def enter(state: GatewayState, request: Request, grant: Grant) -> ClientHandler:
    """Do the rest of `admit` for an authenticated request: open a session, or join one."""
    query, grant = request.query, replace(grant, gateway_host=request.host)
    with state.credentials.spending(handshake.presented_token(request), grant):
        if grant.views or "session" in query:
            return _join(state, grant, query)
        return await _open_or_join_holder(state, _with_box_options(grant, query), query)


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


async def _open_or_join_holder(
    state: GatewayState, grant: Grant, query: dict[str, str]
) -> ClientHandler:
    """Open a session, once its workspace is free, or join the session that holds that."""
    if_held = query.get("if_held", "refuse")
    if if_held not in ("refuse", "join", "take_over"):
        raise Rejection(HTTPStatus.BAD_REQUEST, "if_held must be refuse, join or take_over.")
    name, deadline = grant.box_options.workspace, anyio.current_time() + _HOLDER_TIMEOUT
    while True:
        holder = state.find_holder(grant.session_owner, name) if name else None
        if holder:
            if not holder.ending and if_held == "join":
                return _join_holder(state, grant, query, holder)
            if not holder.ending and if_held == "refuse":
                raise StorageRejection(
                    HTTPStatus.CONFLICT,
                    f"The workspace is held by session {holder.session.id}. "
                    "To use it, set if_held to join or take_over.",
                )
            if not holder.ending:
                holder.hang_up(
                    CloseCode.POLICY_VIOLATION, "Another session took the workspace over."
                )
            await holder.ended.wait()
        _check_room(state, grant, freed=1 if holder in state.sessions else 0)
        try:
            return await _open(state, grant, query)
        except WorkspaceBusy as busy:  # by another replica, or a session that is being admitted
            if anyio.current_time() > deadline:
                raise StorageRejection(HTTPStatus.CONFLICT, str(busy)) from None
        except ToolError as error:
            status = _STATUSES.get(error.code, HTTPStatus.UNPROCESSABLE_ENTITY)
            raise StorageRejection(status, redact(str(error))) from None
        await anyio.sleep(_HOLDER_TIMEOUT / 20)


def _check_room(state: GatewayState, grant: Grant, freed: int) -> None:
    """Refuse one session too many. `freed` of the token's have ended, but are still counted."""
    config = state.config
    if state.draining:
        raise Rejection(HTTPStatus.SERVICE_UNAVAILABLE, "The gateway is stopping.")
    if state.places.total() - freed >= config.max_sessions:
        raise Rejection(
            HTTPStatus.SERVICE_UNAVAILABLE,
            f"All {config.max_sessions} sessions are in use (server.max_sessions).",
        )
    if grant.max_sessions and state.places[grant.token] - freed >= grant.max_sessions:
        raise Rejection(
            HTTPStatus.TOO_MANY_REQUESTS,
            f"This token has all of its {grant.max_sessions} sessions open (max_sessions).",
        )


async def _open(state: GatewayState, grant: Grant, query: dict[str, str]) -> ClientHandler:
    linger = _linger(state, query)
    label = grant.label or query.get("label", "")[:MAX_LABEL_CHARS] or None
    max_frame = handshake.wanted_max_frame(query)
    live = LiveSession(state.runtime, grant, label)
    state.places[grant.token] += 1
    try:
        await live.session.load()
    except BaseException:
        state.places[grant.token] -= 1
        with anyio.CancelScope(shield=True):
            await live.storage.close()
        raise

    async def serve(socket: ClientSocket) -> None:
        try:
            await serve_owner(state, live, max_frame, linger, socket)
        finally:
            state.places[grant.token] -= 1

    return serve


def _with_box_options(grant: Grant, query: dict[str, str]) -> Grant:
    """Add what the URL chooses for the session's box."""
    wanted = {name: query[name] for name in QUERY_OPTIONS if name in query}
    if not wanted:
        return grant
    try:
        options = BoxOptions.parse(wanted)
        grant.require_choice(options)
        return replace(grant, box_options=grant.box_options.merge(options))
    except NotPermitted as error:
        raise StorageRejection(HTTPStatus.FORBIDDEN, str(error)) from None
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
    if "checkpoint" in query or "workspace" in query:
        raise Rejection(
            HTTPStatus.BAD_REQUEST,
            "A socket that joins a session can't choose what it starts from.",
        )
    return _admit_guest(state, grant, query, _find_session(state, grant, query))


def _join_holder(
    state: GatewayState, grant: Grant, query: dict[str, str], holder: LiveSession
) -> ClientHandler:
    if grant.is_ticket and not holder.grant.is_ticket:
        raise StorageRejection(HTTPStatus.FORBIDDEN, "A ticket can't join the session of a token.")
    return _admit_guest(state, grant, query, holder)


def _admit_guest(
    state: GatewayState, grant: Grant, query: dict[str, str], live: LiveSession
) -> ClientHandler:
    if len(live.participants) > MAX_GUESTS:
        raise Rejection(HTTPStatus.TOO_MANY_REQUESTS, f"{MAX_GUESTS} sockets have joined already.")
    linger = _linger(state, query)
    return partial(serve_guest, state, grant, live, handshake.wanted_max_frame(query), linger)


def _linger(state: GatewayState, query: dict[str, str]) -> float:
    return min(handshake.seconds(query, "linger"), state.config.max_linger)


def _resume(line: ResumableLine | None, received: int) -> SocketHandler:
    if line is None:
        raise Rejection(
            HTTPStatus.GONE, "The session has ended, or the token given is not its resume_key."
        )
    if not line.replay.can_resume_from(received):
        raise Rejection(
            HTTPStatus.CONFLICT,
            "`received` must be the number of frames received, on all of the session's sockets.",
        )
    return partial(line.carry, received=received)
