"""Running one program, with its standard streams on the channel."""

from __future__ import annotations

from sandbox.in_box import Channel, children, proctable
from sandbox.in_box.piped import PipedProgram


async def spawn(channel: Channel, argv: list[str], env: dict[str, str], cwd: str | None) -> int:
    """Tell the pid, stream the output and return the exit code. Messages are signals to send.

    When the program exits or the channel closes, all that it started is killed.
    """
    if argv[:3] == ["python3", "-I", "-S"]:  # as LOADER_ARGV, which wants nothing of the box's
        argv = [*children.own_python(), *argv[1:]]
    program = PipedProgram(channel, argv, env, cwd)
    try:
        channel.on_message = lambda number: proctable.send_signal([-program.child.pid], number)
        await channel.tell(program.child.pid)
        await program.relay()
        return program.child.exit_code or 0
    finally:
        program.kill()
        program.close()
