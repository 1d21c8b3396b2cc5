"""Methods that say what can be called."""

from typing import Any, Literal

from gateway.rpc.caller import Caller
from gateway.rpc.methods import catalogue
from sandbox.server.core.registry import RegisteredTool


async def list_tools(
    caller: Caller, format: Literal["openai", "anthropic"] | None = None
) -> dict[str, list[dict[str, Any]]]:
    """List the tools that this socket may call.

    Args:
        format: Return definitions to hand straight to that API, of the available tools but
            live views. They are named like `bash_run`, and such names can be called too.
    """
    runtime = caller.state.runtime
    tools = [(entry.tool, runtime.problem(entry)) for entry in _allowed(caller)]
    return {"tools": catalogue.definitions(tools, format)}


async def discover(caller: Caller) -> dict[str, Any]:
    """Return the OpenRPC document of this gateway."""
    tools = [entry.tool for entry in _allowed(caller)]
    return catalogue.openrpc([*caller.methods.values(), *tools])


def _allowed(caller: Caller) -> list[RegisteredTool]:
    entries = caller.state.runtime.registry.entries
    return [entry for entry in entries if caller.grant.allows(entry.tool.name)]
