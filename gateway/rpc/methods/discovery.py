"""Methods that say what can be called: to programs, to models and to JSON-RPC tooling."""

from collections.abc import Iterable
from typing import Any, Literal

from gateway import __version__
from gateway.rpc.call import Caller
from gateway.telemetry.redaction import redact
from sandbox.server.core.registry import RegisteredTool
from sandbox.server.core.tool import Tool


async def list_tools(
    caller: Caller, format: Literal["openai", "anthropic"] | None = None
) -> dict[str, list[dict[str, Any]]]:
    """List the tools that this socket may call, with their traits, and their resources.

    Args:
        format: Return definitions to hand straight to that API, of the available tools that are
            meant for models. They are named like `bash_run`, and such names can be called too.
    """
    entries = _allowed(caller)
    tools = [(entry.tool, caller.state.runtime.problem(entry)) for entry in entries]
    if format is None:
        backends = {entry.host.name: entry.host.backend for entry in entries if entry.host}
        return {
            "tools": [
                _definition(tool, tool.name, "input_schema")
                | {"traits": tool.traits, "available": problem is None}
                | ({"reason": redact(problem)} if problem else {})
                for tool, problem in tools
            ],
            "resources": [
                {"name": name, "description": backend.description, "version": backend.version}
                for name, backend in backends.items()
            ],
        }
    offered = [tool for tool, problem in tools if problem is None and tool.traits["for_models"]]
    if format == "anthropic":
        return {"tools": [_definition(tool, tool.alias, "input_schema") for tool in offered]}
    functions = (_definition(tool, tool.alias, "parameters") for tool in offered)
    return {"tools": [{"type": "function", "function": function} for function in functions]}


async def discover(caller: Caller) -> dict[str, Any]:
    """Return the OpenRPC document of this gateway."""
    return openrpc([*caller.methods.values(), *(entry.tool for entry in _allowed(caller))])


def openrpc(tools: Iterable[Tool]) -> dict[str, Any]:
    """Describe tools as an OpenRPC document."""
    return {
        "openrpc": "1.3.2",
        "info": {
            "title": "Towline",
            "version": __version__,
            "description": "One WebSocket is one session. Calls may stream `stream` notifications.",
        },
        "methods": [_method(tool) for tool in tools],
    }


def _definition(tool: Tool, name: str, schema_key: str) -> dict[str, Any]:
    return {"name": name, "description": tool.description, schema_key: tool.input_schema}


def _method(tool: Tool) -> dict[str, Any]:
    params = [
        {"name": name, "required": name in tool.required, "schema": schema}
        for name, schema in tool.parameters.items()
    ]
    return {
        "name": tool.name,
        "description": tool.description,
        "paramStructure": "by-name",
        "params": sorted(params, key=lambda param: not param["required"]),
        "result": {"name": "result", "schema": tool.output_schema},
    }


def _allowed(caller: Caller) -> list[RegisteredTool]:
    entries = caller.state.runtime.registry.entries
    return [entry for entry in entries if caller.grant.allows(entry.tool)]
