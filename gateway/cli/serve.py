"""`towline serve`."""

import gc
import logging
import os
import resource
import secrets
import shlex
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from contextlib import suppress
from urllib.parse import quote

import anyio
import msgspec

from gateway.cli.config_option import add_config_option, chosen_config
from gateway.cli.project import add_project_option, use_project
from gateway.server import Server
from gateway.telemetry.logs import logging_to_stderr
from gateway.telemetry.redaction import keep_secret
from sandbox.concurrency.background import open_background
from sandbox.config import ConfigFile
from schemas.config import ServerConfig

logger = logging.getLogger(__name__)

_WANTED_DESCRIPTORS = 65_536
_DESCRIPTORS_PER_SESSION = 7
#: Python's 700 is reached by the frames of one busy moment, none of which is cyclic garbage.
_ALLOCATIONS_PER_COLLECTION = 20_000
_EXAMPLE = (
    '{"jsonrpc":"2.0","id":1,"method":"bash:run","params":{"command":"echo a; sleep 1; echo b"}}'
)


def add_arguments(parser: ArgumentParser) -> None:
    add_config_option(parser)
    add_project_option(parser)
    parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, help="the port; 0 picks a free one (default: 8765)")


def run(arguments: Namespace) -> int:
    file = chosen_config(arguments)
    use_project(file, arguments.project)
    overrides = {k: v for k in ("host", "port") if (v := getattr(arguments, k)) is not None}
    server = msgspec.to_builtins(file.config.server) | overrides
    file.config = msgspec.structs.replace(
        file.config, server=file.convert(server, ServerConfig, ("server",))
    )
    with logging_to_stderr(file.config.server.log):
        _raise_descriptor_limit(file.config.server.max_sessions)
        anyio.run(_serve, file, backend_options={"use_uvloop": True})
    return 0


async def _serve(file: ConfigFile) -> None:
    config = file.config.server
    chosen = (config.token or os.environ.get("TOWLINE_TOKEN", "")).strip()
    token = chosen or secrets.token_urlsafe(24)
    keep_secret([*file.secrets, token])
    server = Server(file, token)
    gc.freeze()  # what is loaded by now stays, and collections needn't pause to look at it
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    # Once glibc has freed a block this large, it keeps an upload's buffers for the next piece,
    # rather than hand them back to the kernel and fault them in again (mallopt(3)).
    bytes(4 * 1024 * 1024)
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with server.listening() as port:
            # Output that isn't a terminal is somebody's log, and no place for a lasting secret.
            shown = token if not chosen or sys.stdout.isatty() else None
            has_bash = "bash" in server.state.runtime.registry.hosts
            print(_banner(config, port, shown, has_bash), flush=True)
            if await anext(signals) == signal.SIGTERM:
                logger.info("Draining")
                async with open_background() as background:
                    with anyio.CancelScope() as draining:
                        background.start(_cancel_at_next, signals, draining)
                        await server.drain()
            logger.info("Stopping")
    logger.info("Stopped")


async def _cancel_at_next(signals: AsyncIterator[object], scope: anyio.CancelScope) -> None:
    await anext(signals)
    scope.cancel()


def _banner(config: ServerConfig, port: int, token: str | None, has_bash: bool) -> str:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    url = f"{'wss' if config.tls else 'ws'}://{f'[{host}]' if ':' in host else host}:{port}"
    target = (
        shlex.quote(f"{url}/?token={quote(token, safe='')}")
        if token
        else f'{shlex.quote(url)} -H "Authorization: Bearer $TOWLINE_TOKEN"'
    )
    request = _EXAMPLE if has_bash else '{"jsonrpc":"2.0","id":1,"method":"tools:list"}'
    console = f"http{url[2:]}/" + (f"#token={quote(token, safe='')}" if token else "")
    exports = f"TOWLINE_URL={shlex.quote(url)}"
    exports += f" TOWLINE_TOKEN={shlex.quote(token)}" if token else ""
    return (
        f"Towline is listening on {url}\n"
        f"Its console is at {console}\n"
        f"For its clients: export {exports}\n\n"
        f"Open a session (with npx in front, if you have no wscat):\n\n  wscat -c {target}\n\n"
        f"and send it a call:\n\n  {request}\n"
    )


def _raise_descriptor_limit(max_sessions: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _WANTED_DESCRIPTORS, max_sessions * _DESCRIPTORS_PER_SESSION)
    with suppress(OSError, ValueError):
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        soft = limit
    if soft < max_sessions * _DESCRIPTORS_PER_SESSION:
        logger.info(
            "The limit of %d open files allows about %d sessions with a box; see `ulimit -Hn`",
            *(soft, soft // _DESCRIPTORS_PER_SESSION),
        )
