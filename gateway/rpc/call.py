"""One request, from its arrival to its response: finding its tool, permission, and running it."""

import itertools
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio
from msgspec import UNSET

from gateway.auth.credentials import Grant
from gateway.rpc import jsonrpc
from gateway.rpc.jsonrpc import Batch, Refusal
from gateway.telemetry.redaction import redact
from gateway.transport.resumable import ResumableLine
from sandbox.concurrency.background import is_failure
from sandbox.context import current_call, current_session_id
from sandbox.server.core.definitions import with_aliases
from sandbox.server.core.registry import RegisteredTool
from sandbox.server.core.tool import Tool
from schemas.errors import (
    Cancelled,
    InternalError,
    NotPermitted,
    OverLimit,
    RpcError,
    TimedOut,
    Unavailable,
)
from schemas.rpc import Params, Request

if TYPE_CHECKING:
    from gateway.rpc.connection import RpcConnection
    from gateway.sessions.live import LiveSession
    from gateway.state import GatewayState

logger = logging.getLogger(__name__)

#: Each one costs the watched session a little, so a socket can't have many.
MAX_LIVE_VIEWS = 8
#: The further seconds for which a guest that has stopped reading may hold a shell, say, or a turn.
_GUEST_GRACE = 5
#: The size up to which history keeps a request whole.
MAX_KEPT_REQUEST = 256 * 1024
#: The ways out of a checkpoint that waits, and how clients learn that the gateway is still there.
_PASS_THE_GATE = ("call:cancel", "session:cancel", "session:end", "session:info")

_arrivals = itertools.count(1)
_guests = itertools.count(1)


@dataclass(eq=False)
class Caller:
    """Who is behind a connection: the owner of a session, or a guest who joined it."""

    state: "GatewayState"
    #: The gateway's own methods, which are given this object and the call.
    methods: Mapping[str, Tool]
    live: "LiveSession"
    grant: Grant
    max_frame: int
    is_owner: bool
    #: What carries its frames, if it may resume after a drop.
    resumable: ResumableLine | None = None
    #: 0 for the owner, and otherwise a number that no other guest has.
    guest: int = field(init=False)

    def __post_init__(self) -> None:
        self.guest = 0 if self.is_owner else next(_guests)


class Call:
    """One request. It is also its tool's `emit`: calling it sends a stream event."""

    _entry: RegisteredTool

    def __init__(
        self,
        request: Request | Refusal,
        size: int,
        connection: "RpcConnection",
        batch: Batch | None = None,
        frame: bytes = b"",
    ) -> None:
        self.size = size
        #: The request as it was sent, if it came alone and history may keep it.
        self.frame = frame if size <= MAX_KEPT_REQUEST else b""
        self.connection = connection
        self.caller = connection.caller
        self.max_frame = self.caller.max_frame
        self.batch = batch
        self.number = next(_arrivals)
        self.id = None if request.id is UNSET else request.id
        #: False for a notification, which gets neither events nor a response.
        self.answered = request.id is not UNSET
        #: Set by `begin`, if the method exists.
        self.tool: Tool | None = None
        #: Whether the tool is one of the gateway's own methods.
        self.is_method = False
        self.begun = self.permitted = self.ended = False
        #: Whether it is waiting for a checkpoint or a restore that came before it.
        self.is_at_gate = False
        self.began_at = self.ended_at = 0.0
        #: The error code that it ended with, or 0.
        self.code = 0
        #: Kept from its end until it is sent.
        self.response = b""
        self.largest_frame = 0
        self._scope: anyio.CancelScope | None = None
        #: As it was sent, so it may be an alias.
        self.method = ""
        self.params: Params = {}
        if isinstance(request, Refusal):
            self.refuse(request.error)
        else:
            self.method, self.params = request.method, request.params
        #: `call:cancel` is the way out from under any limit, so it waits for nothing.
        self.is_urgent = self.method == "call:cancel"

    @property
    def for_model(self) -> bool:
        return self.tool is not None and self.method == self.tool.alias

    def begin(self) -> None:
        """Find the tool, check permission and tell the observers. A failure ends the call."""
        caller = self.caller
        self.begun, self.began_at = True, time.monotonic()
        caller.live.calls.add(self)
        try:
            if tool := caller.methods.get(self.method):
                self.is_method = True
            else:
                self._entry = caller.state.runtime.registry.find(self.method, caller.methods)
                tool = self._entry.tool
            self.tool = tool
            try:
                self._check_permission(tool)
                self.permitted = True
            finally:
                for observer in self.connection.observers:
                    observer.call_started(self, tool)
        except Exception as error:
            self._fail(error)

    async def run(self, scope: anyio.CancelScope) -> None:
        """Run the tool. Whatever happens, the call has then ended and has its `response`."""
        caller = self.caller
        current_call.set(self)
        if current_session_id.get() != caller.live.session.id:  # it has been reset
            current_session_id.set(caller.live.session.id)
        if not self.begun and not self.ended:
            self.begin()
        if self.ended or (tool := self.tool) is None:
            return
        self._scope = scope
        try:
            if not caller.live.gate.is_clear and self.method not in _PASS_THE_GATE:
                self.is_at_gate = True
                await caller.live.gate.wait()
                self.is_at_gate = False
            if self.is_method:
                result = await tool.run(tool.check(self.params), {"caller": caller, "call": self})
            else:
                result = await caller.live.session.call(self._entry, self.params, self)
            response = jsonrpc.success(self.id, result)
            if len(response) >= self.max_frame:
                raise self._too_large("result", len(response))
        except BaseException as error:
            if not is_failure(error) and not isinstance(error, BaseExceptionGroup):
                self._fail(Cancelled("The call was cancelled."))
                raise
            self._fail(error)
        else:
            logger.debug("%s succeeded", tool.name)
            self._end(response)

    def cancel(self) -> None:
        if self._scope:
            self._scope.cancel()
        else:
            self.refuse(Cancelled("The call was cancelled."))

    def refuse(self, error: RpcError) -> None:
        """End a call that hasn't run. Its response doesn't wait behind other queued calls."""
        if not self.ended:
            self._end_with(error)
            self.connection.flow.move_to_front(self)

    async def wait_for_room(self) -> None:
        await self.connection.flow.wait_for_room()

    async def __call__(self, type: str, data: object) -> None:
        if self.largest_frame:
            # Sending to a quick client never waits, so an endless producer must be made to yield.
            await anyio.lowlevel.checkpoint()
        if self.ended or self.tool is None:
            return
        frame = jsonrpc.stream_event(self.id, type, data)
        if len(frame) < self.max_frame:
            self.largest_frame = max(self.largest_frame, len(frame))
            for observer in self.connection.observers:
                observer.event_sent(self, self.tool, frame)
            if self.answered:
                flow = self.connection.flow
                holds_up_owner = not self.caller.is_owner and not self.tool.traits["endless"]
                timeout = flow.stall_timeout + _GUEST_GRACE if holds_up_owner else None
                await flow.send(frame, timeout)
        elif isinstance(data, str) and type in ("stdout", "stderr"):
            await self(type, data[: len(data) // 2])
            await self(type, data[len(data) // 2 :])
        else:
            raise self._too_large(f"{type} event", len(frame))

    def _check_permission(self, tool: Tool) -> None:
        caller, grant = self.caller, self.caller.grant
        if tool.is_live_view:
            running = (c.tool for c in caller.live.calls if c.caller is caller and c.tool)
            if sum(other.is_live_view for other in running) > MAX_LIVE_VIEWS:
                raise OverLimit(f"A socket may have {MAX_LIVE_VIEWS} live views. Cancel one.")
        if self.is_method:  # each checks for itself
            return
        if not grant.allows(tool):
            who = "A read-only view" if grant.views else "This credential"
            raise NotPermitted(f"{who} may not call {tool.name}. tools:list names what it may.")
        host = self._entry.host
        if grant.views and host and host.name not in caller.live.session.open_resources:
            raise NotPermitted(
                f"There is nothing for {tool.name} to show until the session opens it."
            )
        if caller.state.draining:
            raise Unavailable("The gateway is stopping. Open a new session.")

    def _too_large(self, what: str, size: int) -> OverLimit:
        return OverLimit(
            f"The {what} takes {size} bytes, and a frame must stay under {self.max_frame}. "
            "Ask for less, or connect with ?max_frame=BYTES."
        )

    def _fail(self, error: BaseException) -> None:
        name, cause = self.tool.name if self.tool else "A call", error
        while isinstance(cause, BaseExceptionGroup):  # a task group wraps what its tasks raise
            cause = cause.exceptions[0]
        if isinstance(cause, Cancelled):
            logger.info("%s was cancelled", name)
        elif isinstance(cause, RpcError):
            # Not the message, which may quote what the caller sent.
            logger.info("%s failed with %d (%s)", name, cause.code, type(cause).__name__)
        else:
            logger.error("%s raised", name, exc_info=error)
            cause = (
                TimedOut(f"{name} ran out of time.")
                if isinstance(cause, TimeoutError)
                else InternalError(f"{name} hit a bug. The gateway's log has the details.")
            )
        self._end_with(cause)

    def _end_with(self, error: RpcError) -> None:
        self.code = error.code
        message = redact(str(error))
        if self.for_model:
            # Only in the first line: any others quote a file or a program's output.
            first, newline, quoted = message.partition("\n")
            tools = (entry.tool for entry in self.caller.state.runtime.registry.entries)
            message = with_aliases(first, {t.name: t.alias for t in tools}) + newline + quoted
        self._end(jsonrpc.failure(self.id, error, message))

    def _end(self, response: bytes) -> None:
        self.ended, self.ended_at, self.response = True, time.monotonic(), response
        self._scope = None  # it may be the next call's from now on
        if len(response) > self.largest_frame:
            self.largest_frame = len(response)
        if self.begun:
            self.caller.live.forget(self)
            for observer in self.connection.observers:
                observer.call_ended(self)
        else:
            self.began_at = self.ended_at
            for observer in self.connection.observers:
                observer.call_refused(self)
        # Tasks that the call started hold on to it, through their context.
        self.params, self.frame = {}, b""
