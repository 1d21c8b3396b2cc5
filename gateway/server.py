"""The gateway as a whole: starting, draining and stopping in good order."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import anyio
from websockets import CloseCode

from gateway.mcp.endpoint import McpEndpoint
from gateway.routes import route
from gateway.sessions.lifecycle import end_expired_sessions
from gateway.state import GatewayState
from gateway.transport.listener import Listener
from gateway.transport.tls import tls_context
from sandbox.concurrency.background import open_background
from sandbox.config import ConfigFile
from schemas.closing import STOPPING

_POLL_SECONDS = 0.01


class Server:
    """A gateway for one configuration. `token` is its main token."""

    def __init__(self, file: ConfigFile, token: str) -> None:
        self.state = GatewayState(file, token)
        self._tls = tls_context(file)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        """Serve, and yield the port. At the end, sessions are cleaned up and then the backends."""
        state = self.state
        mcp = McpEndpoint(state)
        listener = Listener(partial(route, state, mcp))
        await listener.bind(state.config.host, state.config.port, self._tls)
        async with (
            state.audit.writing() if state.audit else nullcontext(),
            state.histories.recording(),
            state.runtime.running(),
            open_background() as background,
        ):
            mcp.background = background
            background.keep_running(state.dead_peers.run)
            background.keep_running(end_expired_sessions, state)
            try:
                yield await listener.start()
            finally:
                state.draining = True
                listener.stop_accepting()
                with anyio.CancelScope(shield=True):
                    await self._end_sessions()
                    await listener.close_connections()

    async def drain(self) -> None:
        """Turn readiness off, take no new work, and give running calls time to finish."""
        self.state.draining = True
        with anyio.move_on_after(self.state.config.drain_timeout):
            while any(live.busy for live in self.state.sessions):  # noqa: ASYNC110
                await anyio.sleep(_POLL_SECONDS)

    async def _end_sessions(self) -> None:
        while self.state.places.total():  # which counts sessions that have yet to start
            for live in self.state.sessions:
                if not live.ending:
                    live.hang_up(CloseCode.GOING_AWAY, STOPPING)
            await anyio.sleep(_POLL_SECONDS)
