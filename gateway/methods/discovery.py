"""Methods that say what can be called."""

from typing import Any, Literal

from gateway import catalogue
from gateway.conversation import Conversation
from sandbox.server.core.registry import Entry


async def list_tools(
    conversation: Conversation, format: Literal["openai", "anthropic"] | None = None
) -> dict[str, list[dict[str, Any]]]:
    """List the tools that this socket may call.

    Args:
        format: Return definitions to hand straight to that API, of the available tools only.
            They are named like `bash_run`, and such names can be called too.
    """
    runtime = conversation.state.runtime
    tools = [(entry.tool, runtime.problem(entry)) for entry in _allowed(conversation)]
    return {"tools": catalogue.definitions(tools, format)}


async def discover(conversation: Conversation) -> dict[str, Any]:
    """Return the OpenRPC document of this gateway."""
    tools = [entry.tool for entry in _allowed(conversation)]
    return catalogue.openrpc([*conversation.methods.values(), *tools])


def _allowed(conversation: Conversation) -> list[Entry]:
    entries = conversation.state.runtime.registry.entries
    return [entry for entry in entries if conversation.grant.allows(entry.tool.name)]
