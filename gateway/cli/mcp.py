"""`towline mcp`: one session, served to an MCP host over stdio."""

import os
import secrets
from argparse import ArgumentParser, Namespace
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
from msgspec.structs import replace

from gateway.cli.config_option import PACKAGED_CONFIG
from gateway.cli.output import FAILED, print_error
from gateway.cli.project import add_project_option, use_project
from gateway.cli.remote import add_origin_options, open_session, origin_options
from gateway.client import RpcError, Session, connect
from gateway.client.session import Options
from gateway.mcp.server import serve_stdio
from gateway.server import Server
from gateway.telemetry.logs import logging_to_stderr
from gateway.telemetry.redaction import keep_secret
from sandbox.config import load_config
from schemas.errors import ConfigError

_LINGER = 60


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--url", help="default: $TOWLINE_URL, else a private gateway is started")
    # Never ./config.json: hosts start us in whatever folder is open, and plugins are code.
    parser.add_argument(
        "--config",
        type=Path,
        default=PACKAGED_CONFIG,
        metavar="FILE",
        help="for the private gateway (default: the packaged one)",
    )
    add_project_option(parser)
    add_origin_options(parser)


def run(arguments: Namespace) -> int:
    if arguments.project and (arguments.url or os.environ.get("TOWLINE_URL")):
        raise ConfigError("--project needs a private gateway. Give it to `towline serve` instead.")
    return anyio.run(_bridge, arguments, backend_options={"use_uvloop": True})


async def _bridge(arguments: Namespace) -> int:
    origin = origin_options(arguments)
    try:
        async with AsyncExitStack() as stack:
            if url := arguments.url or os.environ.get("TOWLINE_URL"):
                session = await open_session(url, **origin | {"label": "mcp", "linger": _LINGER})
            else:
                session = await _start_private_gateway(arguments, origin, stack)
            await serve_stdio(await stack.enter_async_context(session))
    except (ConnectionError, RpcError) as error:
        print_error(error)
        return FAILED
    return 0


async def _start_private_gateway(
    arguments: Namespace, options: Options, stack: AsyncExitStack
) -> Session:
    """Run a gateway in this process, which it can't outlive, and return a session of it."""
    file, token = load_config(arguments.config), secrets.token_urlsafe(24)
    use_project(file, arguments.project)
    server = replace(file.config.server, host="127.0.0.1", port=0, tls=None, tokens={})
    file.config = replace(file.config, server=server)
    keep_secret([*file.secrets, token])
    stack.enter_context(logging_to_stderr(server.log))
    port = await stack.enter_async_context(Server(file, token).listening())
    return await connect(f"ws://127.0.0.1:{port}", token, **options)
