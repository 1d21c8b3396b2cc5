"""A session's named shells. The supervisor's `shell` module is the other half."""

import anyio
from msgspec import Struct

from sandbox.boxes.limits import LimitName
from sandbox.content.text import Output
from sandbox.in_box import wire
from sandbox.server.backends import Box, Emit, InvalidParams, OverLimit

MAX_SHELLS = 64


class _Ending(Struct):
    exit_code: int
    cwd: str
    timed_out: bool
    restarted: bool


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


class Shells:
    def __init__(self, box: Box, result_chars: int) -> None:
        self._box = box
        self._result_chars = result_chars
        self._turns: dict[str, anyio.Lock] = {}

    async def run(
        self, name: str, command: str, stdin: str | None, timeout: float, emit: Emit | None
    ) -> RunResult:
        script = for_bash(command)
        stdout = Output("stdout", emit, self._result_chars)
        stderr = Output("stderr", emit, self._result_chars)
        async with self._turn(name):
            with (
                self._box.naming_limits(),
                await self._box.open(
                    "shell.run",
                    name=name,
                    command=script,
                    stdin=None if stdin is None else stdin.encode(),
                    timeout=timeout,
                ) as channel,
            ):
                while frame := await channel.next_frame():
                    await (stderr if frame[0] == wire.STDERR else stdout).write(frame[1])
                ending = await channel.result(_Ending)
            await stdout.write(b"", final=True)
            await stderr.write(b"", final=True)
            printed, complaints, limit = str(stdout), str(stderr), None
            if ending.exit_code or complaints:
                # After `2>&1`, the reason for a failure is on stdout.
                said = printed + complaints if ending.exit_code else complaints
                limit = await self._box.limit_reached(said)
        return RunResult(
            stdout=printed,
            stderr=complaints,
            exit_code=ending.exit_code,
            cwd=ending.cwd,
            timed_out=ending.timed_out,
            truncated=stdout.truncated or stderr.truncated,
            restarted=ending.restarted,
            limit=limit,
        )

    def _turn(self, name: str) -> anyio.Lock:
        if name not in self._turns:
            if len(self._turns) >= MAX_SHELLS:
                raise OverLimit(f"A session may have {MAX_SHELLS} shells. Reuse one's name.")
            self._turns[name] = anyio.Lock(fast_acquire=True)
        return self._turns[name]
