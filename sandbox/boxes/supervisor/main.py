"""Serve the gateway until its stream ends, then leave nothing behind."""

from __future__ import annotations

import marshal
import os
import sys

from sandbox.in_box import Channel, children, loop, run_in_fork, wire
from sandbox.in_box import channel as channels

from . import scratch, setup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LARGEST_FRAME = 0xFFFFFFFF  # the gateway is trusted
_CO_COROUTINE = 0x80


def main() -> None:
    try:
        serve()
    finally:
        # As process 1, leaving is enough: the kernel ends all the others.
        if os.getpid() != 1:
            children.kill_all()
        scratch.remove_scratch()
    os._exit(0)


def serve() -> None:
    """Answer the calls that come on stdin, until it ends. Children are left running."""
    input_fd, output_fd = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(null, standard)
    os.close(null)
    children.adopt_orphans()
    loop.run(_serve(input_fd), before_sleep=lambda: channels.flush(output_fd))


async def _serve(input_fd: int) -> None:
    parser = wire.Parser(_LARGEST_FRAME)
    while True:
        await loop.wait(read=[input_fd])
        data = loop.read_now(input_fd, wire.CHUNK_BYTES + wire.HEADER_BYTES)
        if data == b"":
            return
        for number, kind, payload in parser.feed(data or b""):
            if kind == wire.OPEN:
                opened = channels.channels[number] = Channel(number)
                opened.start(_call(opened, *marshal.loads(payload)))
            elif number in channels.channels:
                channels.channels[number].deliver(kind, payload)


async def _call(
    channel: Channel, new: dict[str, object], module: str, name: str, args: Any, kwargs: Any
) -> None:
    """Run a coroutine function here. A plain one may block, so it runs in a fork."""
    setup.LOADER.modules.update(new)
    if module not in sys.modules:
        __import__(module)
    function = getattr(sys.modules[module], name)
    if function.__code__.co_flags & _CO_COROUTINE:
        channel.finish(await function(channel, *args, **kwargs))
    else:
        children.enter_workspace()
        channel.finish_packed(await run_in_fork(lambda: wire.pack(function(*args, **kwargs))))
