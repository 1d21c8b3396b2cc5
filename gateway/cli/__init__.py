"""The `towline` command.

Each subcommand is the module of its name, with `add_arguments(parser)` and `run(arguments)`, which
returns the exit code. Only the chosen one is imported, so that a short command starts quickly.
"""

import argparse
import gc
import importlib
import sys
from types import ModuleType

from gateway import __version__
from schemas.errors import ConfigError

COMMANDS = {
    "serve": "run the gateway",
    "init": "write the default config.json",
    "doctor": "say what works on this host, and the cure for what doesn't",
    "call": "call one tool, streaming its output",
    "cp": "copy a file or a folder to or from a live session or a workspace",
    "forward": "serve a port of a live session's box on this machine",
    "tools": "list a gateway's tools",
    "shell": "open a terminal in a new session",
    "sessions": "list a gateway's live sessions",
    "history": "show a session's calls, or list or delete recorded sessions",
    "cancel": "cancel a live session's running calls",
    "end": "end live sessions",
    "checkpoint": "list or delete checkpoints",
    "workspace": "list or delete workspaces",
    "mcp": "serve the tools to an MCP host, over stdio",
    "image": "pull, import, build, list or remove the images that boxes start from",
    "export": "write a named checkpoint as an OCI image",
    "index": "load files into a retrieval collection",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="towline", description="A WebSocket session gateway for AI agents."
    )
    parser.add_argument("--version", action="version", version=f"towline {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, description=f"Towline: {summary}.")
    name, *words = sys.argv[1:] or [""]
    if name not in COMMANDS:
        parser.parse_args()  # shows the help, the version or the mistake, and exits
    module = _load(name)
    module.add_arguments(commands.choices[name])
    try:
        sys.exit(module.run(commands.choices[name].parse_intermixed_args(words)))
    except ConfigError as error:
        print(f"towline: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _load(name: str) -> ModuleType:
    """Import a command with garbage collection off, which saves a fifth of `towline call`."""
    gc.disable()
    module = importlib.import_module(f"{__name__}.{name}")
    gc.freeze()
    gc.enable()
    return module
