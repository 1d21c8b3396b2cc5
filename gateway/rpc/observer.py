"""`CallObserver`, through which history, the audit log and metrics follow calls."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from sandbox.server.core.tool import Tool
from schemas.rpc import Params

if TYPE_CHECKING:
    from gateway.rpc.call import Call

#: With `secret_input=True`, these still show: they say where the input goes, not what it is.
_PUBLIC_NAMES = frozenset(
    {"job", "ref", "selector", "path", "resource", "image", "checkpoint", "workspace"}
)


class CallObserver:
    """Is told of each call's progress. Its methods run in the call, and must not wait or raise."""

    def call_started(self, call: "Call", tool: Tool) -> None:
        """A call's tool has been found. It runs next, if `call.permitted`."""

    def event_sent(self, call: "Call", tool: Tool, frame: bytes) -> None:
        """A call has produced a stream event."""

    def call_ended(self, call: "Call") -> None:
        """A call has its `response` and `code`. Its `tool` is None if there was no such tool."""

    def call_refused(self, call: "Call") -> None:
        """A call has ended before it began: it was malformed, over a limit, or cancelled."""


def hide_secrets(tool: Tool | None, params: Params) -> Params:
    """Return a call's params, with `[hidden]` for what its tool declares as `secret_input`.

    With no tool, the call may have misspelt the name of one that takes a password.
    """
    if tool is None:
        return _hide_values(params, _PUBLIC_NAMES) if isinstance(params, dict) else []
    secret = tool.traits["secret_input"]
    if not secret:
        return params
    named = params if isinstance(params, dict) else dict(zip(tool.parameters, params, strict=False))
    # Naming what is public also hides a secret whose parameter is misspelt.
    public = _PUBLIC_NAMES if isinstance(secret, bool) else tool.parameters.keys() - secret
    shown = _hide_values(named, public)
    if secret is True and isinstance(options := named.get("options"), dict):
        shown["options"] = _hide_values(options, public)
    return shown


def _hide_values(members: dict[str, object], public: Collection[str]) -> dict[str, object]:
    return {
        name: value if name in public or isinstance(value, bool | None) else "[hidden]"
        for name, value in members.items()
    }
