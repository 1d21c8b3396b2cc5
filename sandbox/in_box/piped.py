"""A program whose standard streams are on a channel."""

from __future__ import annotations

import os
import time

from . import children, loop, proctable, users, wire
from .channel import Channel


class PipedProgram:
    """A `Child` that reads what the channel receives, and whose output the channel sends."""

    def __init__(
        self,
        channel: Channel,
        argv: list[str],
        env: dict[str, str],
        cwd: str | None,
        user: users.User | None = None,
    ) -> None:
        self._channel = channel
        self._stdin = -1
        #: The pipes that have not ended, and the kind of frame for each.
        self._outputs: dict[int, int] = {}
        child_ends: list[int] = []
        try:
            reading, self._stdin = os.pipe()
            os.set_blocking(self._stdin, False)
            child_ends.append(reading)
            for kind in (wire.DATA, wire.STDERR):
                reading, writing = os.pipe()
                os.set_blocking(reading, False)
                self._outputs[reading] = kind
                child_ends.append(writing)
            for fd in child_ends if user else ():
                os.fchmod(fd, 0o666)  # or another user couldn't open /dev/stdout
            self.child = children.Child(argv, child_ends, env, cwd, user)
        except BaseException:
            self.close()
            raise
        finally:
            for fd in child_ends:
                os.close(fd)
        channel.start(self._feed())

    async def relay(self, timeout_after_exit: float = 0) -> None:
        """Send its output until it exits, and for a while what its children still print."""
        while not self.child.has_ended():
            for fd in await loop.wait(self.child.has_ended, read=list(self._outputs)):
                data = loop.read_now(fd, wire.CHUNK_BYTES)
                if data:
                    await self._channel.send(data, self._outputs[fd])
                elif data is not None:
                    del self._outputs[fd]
                    os.close(fd)
        await send_last_output(self._channel, self._outputs, timeout_after_exit)

    def kill(self) -> None:
        """Kill it, and all that it started."""
        with users.AsRoot():
            proctable.kill_sessions([self.child.pid])

    def close(self) -> None:
        """Let go of it. What still runs lives on, and its output is thrown away."""
        self._close_stdin()
        while self._outputs:
            loop.start(discard(self._outputs.popitem()[0]))

    async def _feed(self) -> None:
        await self._channel.copy_to(self._stdin)
        self._close_stdin()

    def _close_stdin(self) -> None:
        if self._stdin >= 0:
            os.close(self._stdin)
            self._stdin = -1


async def send_last_output(channel: Channel, outputs: dict[int, int], timeout: float) -> None:
    """Send what some pipes hold, and what comes for `timeout` more while another process has them.

    Those that end are closed, and taken out of `outputs`, which has the kind of frame for each.
    """
    deadline = None
    ready = list(outputs)
    while True:
        for fd in ready:
            if await channel.send_remains(fd, outputs[fd]):
                del outputs[fd]
                os.close(fd)
        deadline = deadline or time.monotonic() + timeout
        if not outputs or (left := deadline - time.monotonic()) <= 0:
            return
        ready = await loop.wait(read=list(outputs), timeout=left)


async def discard(fd: int) -> None:
    """Read a pipe to its end, so that a background process which holds it can go on printing."""
    while loop.read_now(fd, wire.CHUNK_BYTES) != b"":
        await loop.wait(read=[fd])
    os.close(fd)
