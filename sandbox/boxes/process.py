"""A program running in a box."""

from collections.abc import AsyncIterator
from typing import Literal, Self

from sandbox.boxes.channel import Channel
from sandbox.boxes.supervisor import wire


class Process:
    """Closing it, as a `with` block does, kills the program and all that it started."""

    def __init__(self, channel: Channel, pid: int) -> None:
        #: Its number inside the box.
        self.pid = pid
        #: `send` and `send_eof` reach its stdin; `receive` reads its stdout and skips its stderr.
        self.stream = channel

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.stream.close()

    async def signal(self, number: int) -> None:
        """Signal its process group, if it still runs."""
        if not self.stream.ended:
            await self.stream.tell(int(number))

    async def output(self) -> AsyncIterator[tuple[Literal["stdout", "stderr"], bytes]]:
        """Yield what it prints, until it exits. While nobody reads, it waits."""
        while frame := await self.stream.next_frame():
            yield "stderr" if frame[0] == wire.STDERR else "stdout", frame[1]

    async def wait(self) -> int:
        """Return its exit code, 128 + N for signal N, skipping output that is still unread."""
        return await self.stream.result(int)
