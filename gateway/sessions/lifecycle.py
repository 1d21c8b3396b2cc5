"""A socket's life, once it has been admitted."""

import logging

import anyio

from gateway.auth.admission import Admission, Joining, Opening, Resuming
from gateway.rpc.caller import Caller
from gateway.rpc.connection import Conversation
from gateway.rpc.methods import METHODS
from gateway.sessions.live import LiveSession
from gateway.state import GatewayState
from gateway.transport.resumable import ResumableLine
from gateway.transport.websocket import WebSocket
from sandbox.context import current_session_id

logger = logging.getLogger(__name__)


async def serve_socket(state: GatewayState, socket: WebSocket, admission: Admission) -> None:
    match admission:
        case Opening():
            await _own(state, socket, admission)
        case Joining(grant, max_frame, live):
            caller = Caller(state, METHODS, live, grant, max_frame, is_owner=False)
            guest = Conversation(caller, socket)
            await guest.run()
            await socket.say_goodbye(*guest.goodbye)
        case Resuming(line, received):
            await line.carry(socket, received)


async def _own(state: GatewayState, socket: WebSocket, opening: Opening) -> None:
    """Hold a session from its opening to the end of its cleanup."""
    grant, capacity = opening.grant, state.config.replay_buffer_bytes
    resumable = ResumableLine(opening.linger, capacity) if opening.linger else None
    live = LiveSession(state.runtime, grant, opening.label, resumable)
    caller = Caller(state, METHODS, live, grant, opening.max_frame, is_owner=True)
    owner = Conversation(caller, resumable or socket)
    current_session_id.set(live.session.id)
    logger.info("Session opened from %s, with the token %s", socket.peer, grant.token)
    state.add(live)
    try:
        if resumable is None:
            await owner.run()
            await socket.say_goodbye(*owner.goodbye)
            return
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(resumable.carry, socket, None)
            with resumable.linger_scope:
                await owner.run()
            await (resumable.socket or socket).say_goodbye(*owner.goodbye)
    finally:
        state.remove(live)
