"""Adding a seccomp filter to a box whose provider could not, before it runs any program."""

from __future__ import annotations

from sandbox.boxes.layers.in_box import syscalls
from sandbox.in_box import Channel


async def load(channel: Channel, program: bytes) -> None:
    syscalls.load_seccomp_filter(program)
