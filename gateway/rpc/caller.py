"""Who is behind a socket: what its calls may reach, and the way there."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field

from gateway.auth.credentials import Grant
from gateway.rpc.call import Call
from gateway.sessions.live import LiveSession
from gateway.state import GatewayState
from gateway.telemetry.audit import AuditLog
from gateway.telemetry.private_params import PRIVATE_METHODS, hide_values
from sandbox.server.core.registry import RegisteredTool
from sandbox.server.core.tool import Tool
from schemas.errors import NotPermitted, OverLimit, Unavailable

#: Each one costs the watched session a little, so a viewer can't have many.
MAX_WATCHES = 8


@dataclass(eq=False)
class Caller:
    """The owner of a session, or a guest who joined it."""

    state: GatewayState
    #: The gateway's own methods, which are given this object and the call.
    methods: Mapping[str, Tool]
    live: LiveSession
    grant: Grant
    max_frame: int
    is_owner: bool
    #: A call counts against the limits until its response has been sent.
    in_flight: set[Call] = field(default_factory=set)

    async def record(self, call: Call, audit: AuditLog) -> None:
        """Put a call in the audit log before it is dispatched, or raise Unavailable."""
        tool = self._find(call).tool
        if tool.name == "session:list":  # which the console polls
            return
        params = call.request.params
        if tool.name in PRIVATE_METHODS and not self.state.config.audit_private_params:
            params = hide_values(params, tool.input_schema["properties"])
        await audit.started(call, self.live.session.id, self.grant.token, params)

    def dispatch(self, call: Call) -> Awaitable[object]:
        params = call.request.params
        self.live.calls.add(call)
        entry = self._find(call)
        name = call.method
        if is_watch := name.endswith(":watch"):
            self._check_room_to_watch()
        if method := self.methods.get(
            name
        ):  # unseen by watchers, as these results hold keys and tickets
            return method.run(method.check(params), {"caller": self, "call": call})
        self._check_permission(name)
        if self.is_owner or not is_watch:
            # A person who takes over often does so to enter a password.
            call.show_to(self.live.watchers, private=not self.is_owner and name in PRIVATE_METHODS)
        if entry.tool.ordered:  # one runs at a time, and it waits for room when its turn comes
            call.flow.release(call)
        return self.live.session.call(entry, params, call)

    def _find(self, call: Call) -> RegisteredTool:
        method = self.methods.get(call.method)
        registry = self.state.runtime.registry
        entry = RegisteredTool(method) if method else registry.find(call.method, self.methods)
        call.method, call.known = entry.tool.name, True
        return entry

    def _check_room_to_watch(self) -> None:
        if sum(c.running and c.method.endswith(":watch") for c in self.in_flight) > MAX_WATCHES:
            raise OverLimit(f"A socket may have {MAX_WATCHES} live views. Cancel one.")

    def _check_permission(self, name: str) -> None:
        grant = self.grant
        if not grant.allows(name):
            what = "A read-only view" if grant.views else "This credential"
            raise NotPermitted(f"{what} may not call {name}. tools:list names what it may.")
        if grant.views and name.partition(":")[0] not in self.live.session.open_resources:
            raise NotPermitted(f"There is nothing for {name} to show until the session opens it.")
        if self.state.draining:
            raise Unavailable("The gateway is stopping. Open a new session.")
