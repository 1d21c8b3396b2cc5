"""The periodic checks that end vanished clients' connections and expired sessions."""

import time
from collections.abc import Callable, Iterable

import anyio
from websockets import CloseCode
from websockets.asyncio.server import ServerConnection

from gateway.state import GatewayState
from gateway.transport import liveness, proxied


async def drop_vanished_clients(
    connections: Callable[[], Iterable[ServerConnection]], timeout: float
) -> None:
    while True:
        await anyio.sleep(timeout / 12)
        for connection in list(connections()):
            if _has_vanished(connection, timeout):
                connection.transport.abort()
            await anyio.lowlevel.checkpoint()


def _has_vanished(connection: ServerConnection, timeout: float) -> bool:
    if connection.transport.is_closing():  # it may have closed since the sweep began
        return False
    socket, request = connection.transport.get_extra_info("socket"), connection.request
    if socket and liveness.has_vanished(socket, timeout):
        return True
    return request is not None and proxied.has_vanished(request.headers, timeout)


async def end_expired_sessions(state: GatewayState) -> None:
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
