"""`towline mcp`: one session, served to an MCP host over stdio."""

import os
import secrets
from argparse import ArgumentParser, Namespace
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
from msgspec.structs import replace

from gateway.cli.config_option import unasked_config
from gateway.cli.output import FAILED, print_error
from gateway.cli.project import add_project_option, use_project
from gateway.cli.remote import add_origin_options, open_session, origin_options
from gateway.client import RpcError, Session
from gateway.mcp.server import serve_stdio
from gateway.server import Server
from gateway.telemetry.logs import logging_to_stderr
from gateway.telemetry.redaction import keep_secret
from sandbox.config import load_config
from schemas.errors import ConfigError

_LINGER = 60


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--url", help="default: $TOWLINE_URL, else a private gateway is started")
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="for the private gateway (default: ./config.json, else the packaged one)",
    )
    add_project_option(parser)
    add_origin_options(parser)


def run(arguments: Namespace) -> int:
    url = arguments.url or os.environ.get("TOWLINE_URL")
    if arguments.project and url:
        raise ConfigError("--project needs a private gateway. Give it to `towline serve` instead.")
    return anyio.run(_bridge, url, arguments, backend_options={"use_uvloop": True})


async def _bridge(url: str | None, arguments: Namespace) -> int:
    options = origin_options(arguments) | {"label": "mcp"}
    try:
        async with AsyncExitStack() as stack:
            if url:
                options["linger"] = _LINGER
            else:
                url = await _start_private_gateway(arguments, stack)
            latest = await stack.enter_async_context(AsyncExitStack())

            async def open_next() -> Session:
                await latest.aclose()
                return await latest.enter_async_context(await open_session(url, **options))

            await serve_stdio(await open_next(), open_next)
    except (ConnectionError, RpcError) as error:
        print_error(error)
        return FAILED
    return 0


async def _start_private_gateway(arguments: Namespace, stack: AsyncExitStack) -> str:
    """Run a gateway in this process, which it can't outlive. Return its URL, with the token."""
    file = load_config(arguments.config) if arguments.config else unasked_config()
    token = secrets.token_urlsafe(24)
    use_project(file, arguments.project)
    server = replace(file.config.server, host="127.0.0.1", port=0, tls=None, tokens={})
    file.config = replace(file.config, server=server)
    keep_secret([*file.secrets, token])
    stack.enter_context(logging_to_stderr(server.log))
    port = await stack.enter_async_context(Server(file, token).listening())
    return f"ws://127.0.0.1:{port}/?token={token}"
