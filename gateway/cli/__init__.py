"""The `towline` command.

Each subcommand is the module of its name, with `add_arguments(parser)` and `run(arguments)`, which
returns the exit code. Only the chosen one is imported, so that a short command starts quickly.
"""

import argparse
import importlib
import sys

from gateway import __version__
from schemas.errors import ConfigError

COMMANDS = {
    "serve": "run the gateway",
    "init": "write the default config.json",
    "doctor": "say what works on this host, and the cure for what doesn't",
    "call": "call one tool, streaming its output",
    "tools": "list a gateway's tools",
    "shell": "open a terminal in a new session",
    "sessions": "list a gateway's live sessions",
    "mcp": "serve the tools to an MCP host, over stdio",
    "index": "load files into a retrieval collection",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="towline", description="A WebSocket session gateway for AI agents."
    )
    parser.add_argument("--version", action="version", version=f"towline {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"Towline: {summary}.")
        if sys.argv[1:2] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args()
    try:
        sys.exit(arguments.run(arguments))
    except ConfigError as error:
        print(f"towline: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
