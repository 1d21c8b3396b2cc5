"""Connecting a command to a running gateway."""

import asyncio
import io
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Awaitable, Callable
from typing import Unpack, cast

from gateway.cli.output import FAILED, discard_stdout, print_error
from gateway.client import Refused, RpcError, Session, connect
from gateway.client.session import DEFAULT_WAIT, Options

_ORIGIN_OPTIONS = ("image", "checkpoint", "workspace", "if_held", "cwd", "user", "env", "mounts")


def add_connection_options(parser: ArgumentParser, *, joins: bool = False) -> None:
    parser.add_argument(
        "--url",
        help="default: $TOWLINE_URL, else ws://127.0.0.1:8765. "
        "The token is its ?token=, else $TOWLINE_TOKEN",
    )
    parser.set_defaults(session=None, **dict.fromkeys(_ORIGIN_OPTIONS))
    if joins:
        parser.add_argument("--session", metavar="ID", help="join this live session")
        add_origin_options(parser)


def add_origin_options(parser: ArgumentParser) -> None:
    parser.add_argument("--image", metavar="NAME", help="start the box from this image")
    parser.add_argument("--checkpoint", metavar="ID", help="start from this checkpoint, or name")
    parser.add_argument("--workspace", metavar="NAME", help="keep the files under this name")
    parser.add_argument(
        "--if-held",
        choices=["refuse", "join", "take_over"],
        help="what to do if another session holds the workspace (default: refuse)",
    )
    parser.add_argument("--cwd", metavar="DIR", help="where programs start, in the box")
    parser.add_argument("--user", metavar="NAME", help="whom they run as, in a box from an image")
    parser.add_argument(
        "--env", action="append", type=_variable, metavar="NAME=VALUE", help="a variable for them"
    )
    parser.add_argument(
        "--mount", action="append", dest="mounts", metavar="NAME", help="a named one of box.mounts"
    )


def origin_options(arguments: Namespace) -> Options:
    """What `add_origin_options` has read, as options of `connect`."""
    options = {name: getattr(arguments, name) for name in _ORIGIN_OPTIONS}
    return cast(Options, options | {"env": dict(arguments.env or ())})


def _variable(word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not equals:
        raise ArgumentTypeError("write NAME=VALUE")
    return name, value


async def open_session(url: str | None, **options: Unpack[Options]) -> Session:
    """Connect. If the gateway is full, say so before waiting for it."""
    try:
        return await connect(url, **options | {"wait": 0})
    except Refused as refusal:
        if refusal.retry_after is None:
            raise
        print_error(f"{refusal} Trying again for up to {DEFAULT_WAIT} s.")
    return await connect(url, **options)


def run_in_session(
    arguments: Namespace, work: Callable[[Session, Namespace], Awaitable[int]]
) -> int:
    """Run a command in a session, and return its exit code."""

    async def connect_and_work() -> int:
        options = origin_options(arguments) | {"session": arguments.session, "label": "cli"}
        async with await open_session(arguments.url, **options) as session:
            return await work(session, arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):  # the box wrote UTF-8, whatever the locale here
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        return asyncio.run(connect_and_work())
    except BrokenPipeError:
        return discard_stdout()
    except (RpcError, OSError) as error:
        print_error(error)
        return FAILED
