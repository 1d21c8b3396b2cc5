"""A session's named shells. `in_box.shell` is the other half."""

import anyio
from msgspec import Struct

from sandbox.content.text import Output
from sandbox.in_box import wire
from sandbox.server.backends import Box, Channel, Emit, InvalidParams, LimitName, OverLimit
from sandbox.server.backends.resources.bash.in_box import shell

MAX_SHELLS = 64


class RunResult(Struct):
    stdout: str
    stderr: str
    exit_code: int
    cwd: str
    timed_out: bool
    truncated: bool
    restarted: bool
    #: The limit of the box that was met, if one was.
    limit: LimitName | None


def for_bash(command: str) -> bytes:
    if "\0" in command:
        raise InvalidParams("`command` holds a NUL character, which bash can't read.")
    return command.encode()


async def receive_output(channel: Channel[object], stdout: Output, stderr: Output) -> None:
    """Read a command's output to its end, skipping a terminal's changes of size."""
    while frame := await channel.next_frame():
        if frame[0] != wire.SIDE:
            await (stderr if frame[0] == wire.STDERR else stdout).write(frame[1])


class Shells:
    """Runs commands in a session's shells, one at a time in each."""

    def __init__(self, box: Box, result_chars: int) -> None:
        self._box = box
        self._result_chars = result_chars
        self._locks: dict[str, anyio.Lock] = {}

    async def run(
        self, name: str, command: str, stdin: str | None, timeout: float, emit: Emit | None
    ) -> RunResult:
        script, given = for_bash(command), None if stdin is None else stdin.encode()
        stdout = Output("stdout", emit, self._result_chars)
        stderr = Output("stderr", emit, self._result_chars)
        async with self._lock(name):
            with await self._box.open(shell.run, name, script, given, timeout) as channel:
                await receive_output(channel, stdout, stderr)
                ending = await channel.result()
            await stdout.write(b"", final=True)
            await stderr.write(b"", final=True)
            printed, errors, limit = str(stdout), str(stderr), None
            if ending.exit_code or errors:
                # After `2>&1`, the reason for a failure is on stdout.
                output = printed + errors if ending.exit_code else errors
                limit = await self._box.limit_reached(output)
        return RunResult(
            stdout=printed,
            stderr=errors,
            exit_code=ending.exit_code,
            cwd=ending.cwd,
            timed_out=ending.timed_out,
            truncated=stdout.truncated or stderr.truncated,
            restarted=ending.restarted,
            limit=limit,
        )

    def _lock(self, name: str) -> anyio.Lock:
        if name not in self._locks:
            if len(self._locks) >= MAX_SHELLS:
                raise OverLimit(f"A session may have {MAX_SHELLS} shells. Reuse one's name.")
            self._locks[name] = anyio.Lock(fast_acquire=True)
        return self._locks[name]
