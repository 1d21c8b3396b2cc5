"""Who is behind a socket: what its calls may reach, and the way there."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field

from gateway.call import Call
from gateway.credentials import Grant
from gateway.live_session import LiveSession
from gateway.state import GatewayState
from sandbox.server.core.registry import Entry
from sandbox.server.core.tool import Tool
from schemas.errors import NotPermitted, OverLimit, Unavailable

#: Each one costs the watched session a little, so a viewer can't have many.
MAX_WATCHES = 8
#: A person who takes over often does so to enter a password.
_TYPING = {"bash:input", "browser:type", "browser:press", "browser:dialog", "vm:type", "vm:key"}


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

    def dispatch(self, call: Call) -> Awaitable[object]:
        state, params = self.state, call.request.params
        method = self.methods.get(call.method)
        entry = Entry(method) if method else state.runtime.registry.find(call.method, self.methods)
        name = call.method = entry.tool.name
        call.known = True
        if state.audit and name != "session:list":  # which the console polls
            state.audit.started(call, self.live.session.id, self.grant.token, params)
            call.audited = True
        if is_watch := name.endswith(":watch"):
            self._check_room_to_watch()
        if method:  # unseen by watchers, as these results hold keys and tickets
            return method.run(method.check(params), {"caller": self, "call": call})
        self._check_permission(name)
        if self.is_owner or not is_watch:
            call.show_to(self.live.watchers, private=not self.is_owner and name in _TYPING)
        return self.live.session.call(entry, params, call)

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
