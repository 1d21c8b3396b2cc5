"""The gateway's own methods."""

from collections.abc import Callable
from typing import Any, Literal

from gateway import catalogue
from gateway.call import Call
from gateway.conversation import Conversation
from sandbox.server.core.tool import Tool
from schemas.rpc import Id


async def list_tools(
    conversation: Conversation, format: Literal["openai", "anthropic"] | None = None
) -> dict[str, list[dict[str, Any]]]:
    """List the tools that this gateway serves.

    Args:
        format: Return definitions to hand straight to that API, of the available tools only.
            They are named like `bash_run`, and such names can be called too.
    """
    runtime = conversation.runtime
    tools = [(entry.tool, runtime.problem(entry)) for entry in runtime.registry.entries]
    return {"tools": catalogue.definitions(tools, format)}


async def discover(conversation: Conversation) -> dict[str, Any]:
    """Return the OpenRPC document of this gateway."""
    tools = [entry.tool for entry in conversation.runtime.registry.entries]
    return catalogue.openrpc([*METHODS.values(), *tools])


async def cancel_call(id: Id, conversation: Conversation, call: Call) -> dict[str, bool]:
    """Stop a call, which then answers -32800. `cancelled` is false if it had already ended.

    Args:
        id: The id of the call.
    """
    matches = [
        c for c in conversation.calls if c.answered and c.id == id and c.number < call.number
    ]
    for match in matches:
        match.cancel()
    return {"cancelled": bool(matches)}


async def session_info(conversation: Conversation) -> dict[str, Any]:
    """Return the session's id, the resources that it has open and whether its box has started."""
    session = conversation.session
    return {
        "id": session.id,
        "resources": session.open_resources,
        "box": session.box.started,
        "max_frame": conversation.max_frame,
    }


async def open_resource(
    resource: str, options: dict[str, Any] | None = None, *, conversation: Conversation, call: Call
) -> dict[str, Any]:
    """Initialize a resource now rather than at its first call, and return `session:info`.

    Args:
        resource: A backend's name, such as `browser`, or `box`.
        options: What that resource lets a caller choose, such as a screen size.
    """
    await conversation.session.open_resource(resource, options or {}, call)
    return await session_info(conversation)


async def close_resource(resource: str, conversation: Conversation) -> dict[str, Any]:
    """Clean up a resource now, and return `session:info`. Its next call opens it afresh.

    Args:
        resource: A backend's name, such as `browser`.
    """
    await conversation.session.close_resource(resource)
    return await session_info(conversation)


async def reset_session(conversation: Conversation, call: Call) -> dict[str, Any]:
    """Cancel every call, clean everything up, and return `session:info` of a fresh session."""
    await conversation.reset(call)
    return await session_info(conversation)


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "tools:list": list_tools,
    "rpc.discover": discover,
    "call:cancel": cancel_call,
    "session:info": session_info,
    "session:open": open_resource,
    "session:close": close_resource,
    "session:reset": reset_session,
}
METHODS = {
    name: Tool(name, function, supplied={"conversation", "call"})
    for name, function in _FUNCTIONS.items()
}
