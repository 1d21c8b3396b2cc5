"""A session as the gateway holds it: whose it is, what runs in it and who looks on."""

import logging
import time
from collections.abc import Callable
from functools import partial

import anyio
from websockets import CloseCode

from gateway.auth.credentials import Grant
from gateway.rpc.call import Call
from gateway.sessions.gate import Gate
from gateway.transport.resumable import ResumableLine
from sandbox.boxes.checkpoints import Checkpoint
from sandbox.concurrency.notifier import Notifier
from sandbox.server.core.runtime import Runtime
from sandbox.server.core.session import Session
from sandbox.server.core.storage import SessionStorage

logger = logging.getLogger(__name__)

HangUp = Callable[[int, str], None]

ENDED = "The session has ended."


class LiveSession:
    """A session and its sockets. It outlasts `session:reset`, which replaces only `session`."""

    def __init__(self, runtime: Runtime, grant: Grant, label: str | None) -> None:
        self.storage = SessionStorage(runtime.boxes, grant.session_owner)
        self.grant = grant
        self._runtime = runtime
        self.session = self._new_session()
        self.label = label
        #: Set if it outlives a drop.
        self.resumable: ResumableLine | None = None
        self.opened_at = self.last_active = time.monotonic()
        self.ending = False
        #: Set once it has been cleaned up, and has let go of its workspace.
        self.ended = anyio.Event()
        self.gate = Gate()
        #: The running calls, of the owner's socket and of any that joined it.
        self.calls: set[Call] = set()
        #: A way to end each socket's part, with what that socket may do.
        self.participants: dict[HangUp, Grant] = {}
        self._call_ended = Notifier()

    @property
    def busy(self) -> bool:
        """Whether a call is running. Endless ones, such as live views, don't count."""
        return bool(_not_endless(self.calls))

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

    async def reset(self, resetting: Call, keep_network: bool) -> None:
        """Give later calls a new session, and end the old one with its calls."""
        old, self.session = self.session, self._new_session()
        if keep_network or self.grant.is_ticket:  # a ticket has no way to widen it
            self.session.narrow_network(old.network)
        for hang_up, grant in self.participants.items():
            if grant.views:  # it was given the old session, and nothing of the new
                hang_up(CloseCode.NORMAL_CLOSURE, ENDED)
        logger.info("Session reset, and now %s", self.session.id)
        if self.storage.workspace is None:
            await self._end(old, self._calls_ahead_of(resetting))
            return
        # A workspace has one box at a time, so later calls must wait for the old one's end.
        with self.gate.closed(), anyio.CancelScope(shield=True):
            await self._end(old, self._calls_ahead_of(resetting))
            await self.storage.use_workspace(
                self.grant.box_options.workspace, self.session.id, None
            )

    async def checkpoint(
        self, saving: Call, name: str | None, wait: float
    ) -> tuple[Checkpoint, list[str]]:
        """Save the session as it is between the calls before `saving` and those after it."""
        with self.gate.closed():
            ahead = self._calls_ahead_of(saving)
            changing = {c for c in ahead if c.tool and not c.tool.traits["read_only"]}
            await self._wait_for(_not_endless(changing), wait)
            return await self.session.checkpoint(name)

    async def restore(self, restoring: Call, reference: str, wait: float) -> Checkpoint:
        """Go back to a checkpoint, between the calls before `restoring` and those after it."""
        with self.gate.closed():
            ahead = self._calls_ahead_of(restoring)
            await self._wait_for(_not_endless(ahead), wait)
            return await self.session.restore(
                reference,
                restoring,
                partial(self._cancel, ahead),
                may_widen_network=not self.grant.is_ticket,
            )

    async def end(self) -> None:
        self.hang_up(CloseCode.NORMAL_CLOSURE, ENDED)
        try:
            await self._end(self.session, set(self.calls))
        finally:
            with anyio.CancelScope(shield=True):
                await self.storage.close()
            self.ended.set()
        logger.info("Session closed")

    def _calls_ahead_of(self, call: Call) -> set[Call]:
        """The other running calls, but for the gateway's endless ones, which follow a socket."""
        return {
            other
            for other in self.calls - {call}
            if not other.is_at_gate
            and not (other.is_method and other.tool and other.tool.traits["endless"])
        }

    async def _wait_for(self, calls: set[Call], timeout: float) -> None:
        with anyio.move_on_after(timeout):
            while not calls.isdisjoint(self.calls):
                await self._call_ended.wait()

    async def _cancel(self, calls: set[Call]) -> None:
        for call in calls:
            call.cancel()
        # A tool that is stuck in a thread must not keep the session alive for ever.
        await self._wait_for(calls, self._runtime.cleanup_timeout)

    def _new_session(self) -> Session:
        grant = self.grant
        session = Session(
            self._runtime,
            grant.session_owner,
            self.storage,
            grant.box_options,
            inherits_mounts=not grant.is_ticket,
        )
        if grant.secrets:
            session.box.add_secrets(grant.secrets)
        return session

    async def _end(self, session: Session, calls: set[Call]) -> None:
        with anyio.CancelScope(shield=True):
            await self._cancel(calls)
            await session.end()


def _not_endless(calls: set[Call]) -> set[Call]:
    return {call for call in calls if not (call.tool and call.tool.traits["endless"])}
