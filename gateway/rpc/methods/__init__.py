"""The gateway's own methods. Like tools, they are described by signatures and docstrings."""

from collections.abc import Callable

from gateway.rpc.methods import discovery, own_session, sharing
from sandbox.server.core.tool import Tool

_FUNCTIONS: dict[str, Callable[..., object]] = {
    "tools:list": discovery.list_tools,
    "rpc.discover": discovery.discover,
    "call:cancel": own_session.cancel_call,
    "session:info": own_session.describe,
    "session:open": own_session.open_resource,
    "session:close": own_session.close_resource,
    "session:reset": own_session.reset,
    "session:list": sharing.list_sessions,
    "session:watch": sharing.watch,
    "ticket:create": sharing.create_ticket,
}
METHODS = {
    name: Tool(name, function, supplied={"caller", "call"}) for name, function in _FUNCTIONS.items()
}
