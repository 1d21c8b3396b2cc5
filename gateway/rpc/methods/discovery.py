"""Methods that say what can be called: to programs, to models and to JSON-RPC tooling."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import anyio
from msgspec import Meta

from gateway import __version__
from gateway.rpc.call import Call, Caller
from gateway.telemetry.redaction import redact
from sandbox.server.core.definitions import Definition, definitions
from sandbox.server.core.registry import RegisteredTool
from sandbox.server.core.tool import Tool

Format = Literal["anthropic", "openai", "openai-responses"]
Patterns = Annotated[list[Annotated[str, Meta(max_length=100)]], Meta(max_length=100)]
#: A backend adds its tools one by one. Changes this close together make one event.
_SETTLE_SECONDS = 0.1


async def list_tools(
    caller: Caller, format: Format | None = None, tools: Patterns | None = None
) -> dict[str, list[dict[str, Any]]]:
    """List the tools that this socket may call, with their traits, and their resources.

    Args:
        format: Return definitions to hand straight to that API, of the available tools that are
            meant for models. They are named like `bash_run`, and such names can be called too.
            `openai` is for Chat Completions.
        tools: Only the tools that match one of these patterns, such as `bash:*` or `file_read`.
    """
    entries = [entry for entry in _allowed(caller) if tools is None or _matches(entry.tool, tools)]
    problems = {entry.tool: caller.state.runtime.problem(entry) for entry in entries}
    if format:
        offered = [t for t, problem in problems.items() if not problem and t.traits["for_models"]]
        return {"tools": [_in_format(each, format) for each in definitions(offered)]}
    backends = {entry.host.name: entry.host.backend for entry in entries if entry.host}
    return {
        "tools": [
            {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
            | {"traits": tool.traits, "available": problem is None}
            | ({"reason": redact(problem)} if problem else {})
            for tool, problem in problems.items()
        ],
        "resources": [
            {"name": name, "description": backend.description, "version": backend.version}
            for name, backend in backends.items()
        ],
    }


async def watch_tools(caller: Caller, call: Call) -> None:
    """Stream `changed` with `{warming_up}`: at once, and whenever the tools may have changed."""
    runtime = caller.state.runtime
    registry, seen = runtime.registry, None
    while True:
        while seen == registry.version:
            await registry.changed.wait()
        seen = registry.version
        await call("changed", {"warming_up": not runtime.settled})
        await anyio.sleep(_SETTLE_SECONDS)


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


def _matches(tool: Tool, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, each) for each in patterns for name in (tool.name, tool.alias))


def _in_format(definition: Definition, format: Format) -> dict[str, Any]:
    named = {"name": definition.name, "description": definition.description}
    if format == "anthropic":
        return named | {"input_schema": definition.schema}
    function = named | {"parameters": definition.schema}
    if format == "openai":
        return {"type": "function", "function": function}
    # This API is strict unless told otherwise, and would then make every parameter required.
    return {"type": "function", **function, "strict": False}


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
