"""The tools, described for models and for JSON-RPC tooling."""

from collections.abc import Iterable
from typing import Any

from gateway import __version__
from gateway.telemetry.redaction import redact
from sandbox.server.core.tool import Tool
from schemas.rpc import is_live_view


def definitions(tools: list[tuple[Tool, str | None]], format: str | None) -> list[dict[str, Any]]:
    """Describe tools, each given with the reason that it is unavailable, if it is."""
    if format is None:
        return [
            _definition(tool, tool.name, "input_schema")
            | {"available": problem is None}
            | ({"reason": redact(problem)} if problem else {})
            for tool, problem in tools
        ]
    available = [tool for tool, problem in tools if problem is None and not is_live_view(tool.name)]
    if format == "anthropic":
        return [_definition(tool, tool.alias, "input_schema") for tool in available]
    return [
        {"type": "function", "function": _definition(tool, tool.alias, "parameters")}
        for tool in available
    ]


def openrpc(tools: Iterable[Tool]) -> dict[str, Any]:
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
    required = tool.input_schema["required"]
    params = [
        {"name": name, "required": name in required, "schema": schema}
        for name, schema in tool.input_schema["properties"].items()
    ]
    return {
        "name": tool.name,
        "description": tool.description,
        "paramStructure": "by-name",
        "params": sorted(params, key=lambda param: not param["required"]),
        "result": {"name": "result", "schema": tool.output_schema},
    }
