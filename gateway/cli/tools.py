"""`towline tools`: list a gateway's tools, or describe one."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from gateway.cli.output import print_table
from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import Session, UnknownTool
from sandbox.server.core.json_schema import spell_type


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tool", nargs="?", help="describe this one in full")
    add_connection_options(parser)


def run(arguments: Namespace) -> int:
    return run_in_session(arguments, _list)


async def _list(session: Session, arguments: Namespace) -> int:
    tools = {tool["name"]: tool for tool in (await session.call("tools:list"))["tools"]}
    summaries = {
        name: tool["description"] if tool["available"] else f"Unavailable: {tool['reason']}"
        for name, tool in tools.items()
    }
    if arguments.tool is None:
        print_table([[name, summary.partition("\n")[0]] for name, summary in summaries.items()])
        return 0
    if arguments.tool not in tools:
        raise UnknownTool(f"No tool is named {arguments.tool!r}. `towline tools` names them all.")
    print(summaries[arguments.tool], end="\n\n")
    schema = tools[arguments.tool]["input_schema"]
    required = schema.get("required", ())
    params = schema.get("properties", {}).items()
    print_table([_row(name if name in required else f"{name}?", each) for name, each in params])
    return 0


def _row(name: str, schema: dict[str, Any] | bool) -> list[str]:
    param = schema if isinstance(schema, dict) else {}  # `true` is a schema too
    default = "" if param.get("default") is None else f" = {json.dumps(param['default'])}"
    return [name, spell_type(param) + default, param.get("description", "")]
