"""A session as the gateway holds it: whose it is, what runs in it and who looks on."""

import logging
import time
from collections.abc import Callable

import anyio
from websockets import CloseCode

from gateway.auth.credentials import Grant
from gateway.rpc.call import Call
from gateway.transport.resumable import ResumableLine
from sandbox.concurrency.notifier import Notifier
from sandbox.server.core.runtime import Runtime
from sandbox.server.core.session import Session

logger = logging.getLogger(__name__)

HangUp = Callable[[int, str], None]

_ENDED = "The session has ended."


class LiveSession:
    """A session and its sockets. It outlasts `session:reset`, which replaces only `session`."""

    def __init__(
        self, runtime: Runtime, grant: Grant, label: str | None, resumable: ResumableLine | None
    ) -> None:
        self.session = Session(runtime, grant.session_owner, grant.box_options)
        self.grant = grant
        self.label = label
        self.resumable = resumable
        self.opened_at = self.last_active = time.monotonic()
        self.ending = False
        #: The running calls, of the owner's socket and of any that joined it.
        self.calls: set[Call] = set()
        #: A way to end each socket's part, with what that socket may do.
        self.participants: dict[HangUp, Grant] = {}
        self._runtime = runtime
        self._call_ended = Notifier()

    @property
    def busy(self) -> bool:
        """Whether a call is running. Endless ones, such as live views, don't count."""
        return any(not (call.tool and call.tool.traits["endless"]) for call in self.calls)

    def forget(self, call: Call) -> None:
        """Note that a call has ended."""
        self.calls.discard(call)
        if not call.caller.grant.views:  # looking on doesn't keep a session alive
            self.last_active = call.ended_at
        self._call_ended.notify()

    def hang_up(self, code: int, reason: str) -> None:
        """Close every socket of the session. The owner's then cleans up."""
        self.ending = True
        for hang_up in self.participants:
            hang_up(code, reason)

    async def reset(self, resetting: Call) -> None:
        """Give later calls a new session, and end the old one with its calls."""
        old = self.session
        self.session = Session(self._runtime, old.owner, self.grant.box_options)
        for hang_up, grant in self.participants.items():
            if grant.views:  # it was given the old session, and nothing of the new
                hang_up(CloseCode.NORMAL_CLOSURE, _ENDED)
        logger.info("Session reset, and now %s", self.session.id)
        # The gateway's own live view follows the socket, and carries on with the new session.
        kept = {c for c in self.calls if c.is_method and c.tool and c.tool.is_live_view}
        await self._end(old, self.calls - kept - {resetting})

    async def end(self) -> None:
        self.hang_up(CloseCode.NORMAL_CLOSURE, _ENDED)
        await self._end(self.session, set(self.calls))
        logger.info("Session closed")

    async def _end(self, session: Session, calls: set[Call]) -> None:
        for call in calls:
            call.cancel()
        # A tool that is stuck in a thread must not keep the session alive for ever.
        with anyio.move_on_after(self._runtime.cleanup_timeout, shield=True):
            while not calls.isdisjoint(self.calls):
                await self._call_ended.wait()
        with anyio.CancelScope(shield=True):
            await session.end()
