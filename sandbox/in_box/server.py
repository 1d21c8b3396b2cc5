"""Answering the gateway's calls, in the supervisor or in a stand-alone program."""

from __future__ import annotations

import marshal
import os
import sys

from . import children, loop, wire
from .channel import Channel, channels, flush
from .forked import run_in_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: In a box, the class `Bundle` of the gateway's `bundle.loader`.
LOADER: Any = globals()["__loader__"]
_LARGEST_FRAME = 0xFFFFFFFF  # the gateway is trusted
_CO_COROUTINE = 0x80

_last_function: object = None


def serve() -> None:
    """Answer the calls that come on stdin, until it ends. Children are left running."""
    input_fd, output_fd = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(null, standard)
    os.close(null)
    children.adopt_orphans()
    loop.run(_serve(input_fd), before_sleep=lambda: flush(output_fd))


async def _serve(input_fd: int) -> None:
    parser = wire.Parser(_LARGEST_FRAME)
    while True:
        await loop.wait(read=[input_fd])
        data = loop.read_now(input_fd, wire.CHUNK_BYTES + wire.HEADER_BYTES)
        if data == b"":
            return
        for number, kind, payload in parser.feed(data or b""):
            if kind == wire.OPEN:
                opened = channels[number] = Channel(number)
                opened.start(_call(opened, *marshal.loads(payload)))
            elif number in channels:
                channels[number].deliver(kind, payload)


async def _call(
    channel: Channel, new: dict[str, object], module: str, name: str, args: Any, kwargs: Any
) -> None:
    """Run a coroutine function here. A plain one may block, so it runs in a fork."""
    global _last_function
    LOADER.modules.update(new)
    if module not in sys.modules:
        __import__(module)
    function = getattr(sys.modules[module], name)
    channel.previous_function, _last_function = _last_function, function
    if function.__code__.co_flags & _CO_COROUTINE:
        channel.finish(await function(channel, *args, **kwargs))
    else:
        children.enter_workspace()
        result = await run_in_fork(lambda: wire.pack(function(*args, **kwargs)))
        channel.close_with(wire.RESULT, result)
