"""Serve the gateway until its stream ends, then leave nothing behind."""

from __future__ import annotations

import marshal
import os
import sys

from . import channel as channels
from . import children, loop, place, wire
from .channel import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LARGEST_FRAME = 0xFFFFFFFF  # the gateway is trusted


def main() -> None:
    input_fd, output_fd = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):
        os.dup2(null, standard)
    os.close(null)
    try:
        children.adopt_orphans()
        loop.run(_serve(input_fd), before_sleep=lambda: channels.flush(output_fd))
    finally:
        # As process 1, leaving is enough: the kernel ends all the others.
        if os.getpid() != 1:
            children.kill_all()
        place.remove_scratch()
    os._exit(0)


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
                opened.start(_run_service(opened, *marshal.loads(payload)))
            elif number in channels.channels:
                channels.channels[number].deliver(kind, payload)


async def _run_service(channel: Channel, service: str, arguments: dict[str, Any]) -> None:
    module, _, function = f"{__package__}.{service}".rpartition(".")
    if module not in sys.modules:
        __import__(module)
    channel.finish(await getattr(sys.modules[module], function)(channel, **arguments))
