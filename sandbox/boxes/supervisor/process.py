"""Running one program, with its standard streams on the channel."""

from __future__ import annotations

import os

from sandbox.in_box import Channel, children, loop, proctable, wire


async def spawn(channel: Channel, argv: list[str], env: dict[str, str], cwd: str | None) -> int:
    """Tell the pid, stream the output and return the exit code. Messages are signals to send.

    When the program exits or the channel closes, all that it started is killed.
    """
    child_ends: list[int] = []
    our_ends: list[int] = []
    child = None
    try:
        for stream in range(3):
            reading, writing = os.pipe()
            child_ends.append(writing if stream else reading)
            our_ends.append(reading if stream else writing)
            os.set_blocking(our_ends[-1], False)
        child = running = children.Child(argv, child_ends, env, cwd)
        while child_ends:
            os.close(child_ends.pop())
        stdin, stdout, stderr = our_ends

        async def feed() -> None:
            await channel.copy_to(stdin)
            our_ends.remove(stdin)
            os.close(stdin)

        channel.on_message = lambda number: proctable.send_signal([-running.pid], number)
        await channel.tell(running.pid)
        channel.start(feed())
        outputs = {stdout: wire.DATA, stderr: wire.STDERR}
        while not running.has_ended():
            for fd in await loop.wait(running.has_ended, read=list(outputs)):
                data = loop.read_now(fd, wire.CHUNK_BYTES)
                if data:
                    await channel.send(data, outputs[fd])
                elif data is not None:
                    del outputs[fd]
        for fd, kind in outputs.items():
            await channel.send_remains(fd, kind)
        return running.exit_code or 0
    finally:
        for fd in child_ends + our_ends:
            os.close(fd)
        if child:
            proctable.kill_sessions([child.pid])
