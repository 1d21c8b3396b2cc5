"""Admission: whether a request may open a session, join one or resume its own."""

from dataclasses import dataclass
from http import HTTPStatus

from gateway.auth.credentials import Grant
from gateway.sessions.live import LiveSession
from gateway.state import GatewayState
from gateway.transport import handshake
from gateway.transport.http import Rejection, Request
from gateway.transport.resumable import ResumableLine

MAX_GUESTS = 64
MAX_LABEL_CHARS = 200


@dataclass(frozen=True)
class Opening:
    """Permission to open a new session."""

    grant: Grant
    max_frame: int
    linger: float
    label: str | None


@dataclass(frozen=True)
class Joining:
    """Permission to join a session as a guest or viewer."""

    grant: Grant
    max_frame: int
    live: LiveSession


@dataclass(frozen=True)
class Resuming:
    """Permission to resume a session, whose first `received` frames the client has."""

    line: ResumableLine
    received: int


Admission = Opening | Joining | Resuming


async def admit(state: GatewayState, request: Request) -> Admission:
    """Admit a request, or raise Rejection. Only success spends a ticket.

    An Opening holds a place in `state.places`, which whoever serves it must give back.
    """
    query = request.query
    handshake.check_origin(request, state.config.allowed_origins)
    if query.get("replica", state.config.replica) != state.config.replica:
        raise Rejection(
            HTTPStatus.MISDIRECTED_REQUEST,
            "This is another replica. Its own has gone, or `replica` isn't routed by.",
        )
    secret = handshake.presented_token(request)
    if "received" in query:
        received = handshake.whole_number(query, "received", at_least=0)
        live = await state.guesses.look_up(request, secret, state.find_resumable)
        return _resume(live, received)
    grant = await authenticate(state, request)
    admission = (
        _join(state, grant, query)
        if grant.views or "session" in query
        else _open(state, grant, query)
    )
    state.credentials.spend(secret, grant)
    return admission


async def authenticate(state: GatewayState, request: Request) -> Grant:
    """Return what the request's token or ticket allows, or raise Rejection."""
    secret = handshake.presented_token(request)
    if grant := await state.guesses.look_up(request, secret, state.credentials.find):
        return grant
    raise Rejection(
        HTTPStatus.UNAUTHORIZED,
        "The token is missing or wrong, or the ticket is spent or expired. "
        "Send `Authorization: Bearer TOKEN` or ?token=TOKEN.",
    )


def _open(state: GatewayState, grant: Grant, query: dict[str, str]) -> Opening:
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
    opening = Opening(grant, handshake.wanted_max_frame(query), linger, label)
    state.places[grant.token] += 1
    return opening


def _join(state: GatewayState, grant: Grant, query: dict[str, str]) -> Joining:
    live = state.find_session(query.get("session") or grant.views or "")
    if live is None or not (grant.reaches(live.grant) or grant.views == live.session.id):
        raise Rejection(HTTPStatus.NOT_FOUND, "This credential reaches no session with that id.")
    if len(live.participants) > MAX_GUESTS:
        raise Rejection(HTTPStatus.TOO_MANY_REQUESTS, f"{MAX_GUESTS} sockets have joined already.")
    return Joining(grant, handshake.wanted_max_frame(query), live)


def _resume(live: LiveSession | None, received: int) -> Resuming:
    if live is None or live.resumable is None:
        raise Rejection(
            HTTPStatus.GONE, "The session has ended, or the token given is not its resume_key."
        )
    if not live.resumable.replay.can_resume_from(received):
        raise Rejection(
            HTTPStatus.CONFLICT,
            "`received` must be the number of frames received, on all of the session's sockets.",
        )
    return Resuming(live.resumable, received)
