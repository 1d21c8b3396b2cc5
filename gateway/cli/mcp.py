"""`towline mcp`: one session, served to an MCP host over stdio."""

import os
import secrets
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from msgspec.structs import replace

from gateway.cli.config_option import PACKAGED_CONFIG
from gateway.cli.output import FAILED, print_error
from gateway.cli.remote import open_session
from gateway.client import Session, connect
from gateway.mcp.server import serve_stdio
from gateway.server import Server
from gateway.telemetry.logs import logging_to_stderr
from gateway.telemetry.redaction import keep_secret
from sandbox.config import load_config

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


def run(arguments: Namespace) -> int:
    return anyio.run(_bridge, arguments, backend_options={"use_uvloop": True})


async def _bridge(arguments: Namespace) -> int:
    url = arguments.url or os.environ.get("TOWLINE_URL")
    try:
        async with (
            await open_session(url, label="mcp", linger=_LINGER)
            if url
            else _private_session(arguments.config)
        ) as session:
            await serve_stdio(session)
    except ConnectionError as error:
        print_error(error)
        return FAILED
    return 0


@asynccontextmanager
async def _private_session(config: Path) -> AsyncIterator[Session]:
    """A session of a gateway that runs in this process, and so can't outlive it."""
    file, token = load_config(config), secrets.token_urlsafe(24)
    server = replace(file.config.server, host="127.0.0.1", port=0, tls=None, tokens={})
    file.config = replace(file.config, server=server)
    keep_secret([*file.secrets, token])
    with logging_to_stderr(server.log):
        async with (
            Server(file, token).listening() as port,
            connect(f"ws://127.0.0.1:{port}", token) as session,
        ):
            yield session
