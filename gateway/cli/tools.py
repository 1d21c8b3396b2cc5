"""`towline tools`."""

from argparse import ArgumentParser, Namespace

from gateway.cli.remote import add_connection_options, in_session, print_table
from gateway.client import Session, UnknownTool
from sandbox.server.core.json_schema import spell_type


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tool", nargs="?", help="describe this one in full")
    add_connection_options(parser)


def run(arguments: Namespace) -> int:
    return in_session(arguments, _list)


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
    print_table(
        [
            [name + "?" * (name not in schema["required"]), spell_type(p), p.get("description", "")]
            for name, p in schema["properties"].items()
        ]
    )
    return 0
