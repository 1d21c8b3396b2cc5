"""Serving an admitted socket, and a session's life from opening to expiry or close."""

import logging
import time

import anyio
from websockets import CloseCode

from gateway.auth.credentials import Grant, digest
from gateway.rpc.call import Caller
from gateway.rpc.connection import RpcConnection
from gateway.rpc.methods import METHODS
from gateway.sessions.live import ENDED, LiveSession
from gateway.state import GatewayState
from gateway.transport.resumable import ResumableLine
from gateway.transport.websocket import ClientSocket, WebSocket
from sandbox.context import current_session_id

logger = logging.getLogger(__name__)


async def serve_owner(
    state: GatewayState, live: LiveSession, max_frame: int, linger: float, socket: ClientSocket
) -> None:
    """Hold a new session from its opening to the end of its cleanup."""
    live.resumable = line = _line(state, linger, socket)
    owner = Caller(state, METHODS, live, live.grant, max_frame, is_owner=True, resumable=line)
    current_session_id.set(live.session.id)
    logger.info("Session opened from %s, with the token %s", socket.peer, live.grant.token)
    state.add(live)
    try:
        await _serve(owner, socket)
    finally:
        state.remove(live)


async def serve_guest(
    state: GatewayState,
    grant: Grant,
    live: LiveSession,
    max_frame: int,
    linger: float,
    socket: ClientSocket,
) -> None:
    """Serve a socket that has joined a session, until either of them ends."""
    if live.ending:  # since its admission, and so without hanging up on this socket
        await socket.close(CloseCode.NORMAL_CLOSURE, ENDED)
        return
    line = _line(state, linger, socket)
    guest = Caller(state, METHODS, live, grant, max_frame, is_owner=False, resumable=line)
    await _serve(guest, socket)


def _line(state: GatewayState, linger: float, socket: ClientSocket) -> ResumableLine | None:
    lingers = linger and isinstance(socket, WebSocket)  # nothing else can drop
    return ResumableLine(linger, state.config.replay_buffer_bytes) if lingers else None


async def _serve(caller: Caller, socket: ClientSocket) -> None:
    """Serve a client on this socket, and on any with which it resumes."""
    line = caller.resumable
    connection = RpcConnection(caller, line or socket)
    if line is None or not isinstance(socket, WebSocket):
        await connection.run()
        await socket.close(*connection.goodbye)
        return
    caller.state.resumable[digest(line.key)] = caller
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(line.carry, socket, None)
        try:
            with line.linger_scope:
                await connection.run()
        finally:
            del caller.state.resumable[digest(line.key)]
        await (line.socket or socket).close(*connection.goodbye)


async def end_expired_sessions(state: GatewayState) -> None:
    """Keep ending the sessions that pass `idle_timeout` or `max_lifetime`."""
    idle, lifetime = state.config.idle_timeout, state.config.max_lifetime
    while idle or lifetime:
        await anyio.sleep(min(limit for limit in (idle, lifetime, 10) if limit) / 10)
        now = time.monotonic()
        for live in state.sessions:
            if lifetime and now - live.opened_at > lifetime:
                reason = f"The session has had its {lifetime:g} s (server.max_lifetime)."
            elif idle and now - live.last_active > idle and not live.busy:
                reason = f"The session was idle for {idle:g} s (server.idle_timeout)."
            else:
                continue
            live.hang_up(CloseCode.POLICY_VIOLATION, reason)
