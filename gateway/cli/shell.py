"""`towline shell`: this terminal, attached to a bash in a box."""

import asyncio
import codecs
import os
import shutil
import signal
import sys
import termios
import tty
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, suppress

from gateway.cli.remote import add_connection_options, run_in_session
from gateway.client import RpcError, Session
from schemas.errors import ConfigError

_STDIN = 0


def add_arguments(parser: ArgumentParser) -> None:
    add_connection_options(parser, joins=True)


def run(arguments: Namespace) -> int:
    if not os.isatty(_STDIN):
        raise ConfigError("`towline shell` needs a terminal. In scripts, use `towline call`.")
    return run_in_session(arguments, _attach)


async def _attach(session: Session, arguments: Namespace) -> int:
    job = (await session.call("bash:start", pty=True, **_size()))["job"]
    loop = asyncio.get_running_loop()
    keys: asyncio.Queue[bytes | None] = asyncio.Queue()  # None when the window has changed
    with ExitStack() as undo:
        undo.callback(termios.tcsetattr, _STDIN, termios.TCSADRAIN, termios.tcgetattr(_STDIN))
        tty.setraw(_STDIN, termios.TCSADRAIN)
        loop.add_reader(_STDIN, lambda: keys.put_nowait(os.read(_STDIN, 65536)))
        undo.callback(loop.remove_reader, _STDIN)
        loop.add_signal_handler(signal.SIGWINCH, keys.put_nowait, None)
        undo.callback(asyncio.create_task(_send_input(session, job, keys)).cancel)
        async with session.stream("bash:attach", job=job) as output:
            async for event in output:
                sys.stdout.buffer.write(event.data.encode())
                sys.stdout.flush()
            return int((await output.result())["exit_code"])


async def _send_input(session: Session, job: int, keys: asyncio.Queue[bytes | None]) -> None:
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    while True:
        pressed = await keys.get()
        with suppress(RpcError, ConnectionError):  # the output's end says what happened
            if pressed is None:
                await session.call("bash:resize", job=job, **_size())
            else:
                await session.call("bash:input", job=job, data=decode(pressed))


def _size() -> dict[str, int]:
    size = shutil.get_terminal_size()
    return {"cols": size.columns, "rows": size.lines}
