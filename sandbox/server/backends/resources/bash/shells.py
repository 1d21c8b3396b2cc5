"""A session's named shells, which `bash:run` uses. `in_box.shell` is the other half."""

import anyio
from msgspec import UNSET, Struct, UnsetType

from sandbox.content.command_output import CommandOutput
from sandbox.content.text import Output
from sandbox.in_box import wire
from sandbox.server.backends import Box, Channel, Emit, InvalidParams, LimitName, OverLimit
from sandbox.server.backends.resources.bash.in_box import saved_state, shell
from sandbox.server.backends.resources.bash.stray_break import without_our_loop

MAX_SHELLS = 64
MAX_STATE_MIB = 16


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
    #: Why connections out of the box have failed. Absent if none has.
    network_errors: list[str] | UnsetType = UNSET


class Shells:
    """Runs commands in a session's shells, one at a time in each."""

    def __init__(self, box: Box, result_chars: int) -> None:
        self._box = box
        self._result_chars = result_chars
        self._locks: dict[str, anyio.Lock] = {}

    async def run(
        self,
        name: str,
        command: str,
        stdin: str | None,
        timeout: float,
        emit: Emit | None,
        raw: bool,
    ) -> RunResult:
        script = for_bash(without_our_loop(command))
        given = None if stdin is None else stdin.encode()
        stdout = CommandOutput("stdout", emit, self._result_chars, raw)
        stderr = CommandOutput("stderr", emit, self._result_chars, raw)
        async with self._lock(name):
            with await self._box.open(shell.run, name, script, given, timeout) as channel:
                await receive_output(channel, stdout, stderr)
                ending = await channel.result()
            if name == "main":
                self._box.shell_directory = ending.cwd
            await stdout.finish(self._box)
            await stderr.finish(self._box)
            printed, errors, limit = str(stdout), str(stderr), None
            if ending.exit_code or errors:
                # After `2>&1`, the reason for a failure is on stdout.
                output = printed + errors if ending.exit_code else errors
                limit = await self._box.limit_reached(output)
            failed_work = f"{command}\n{errors}" if ending.exit_code else ""
            network_errors = await self._box.network_errors(failed_work)
        return RunResult(
            stdout=printed,
            stderr=errors,
            exit_code=ending.exit_code,
            cwd=ending.cwd,
            timed_out=ending.timed_out,
            truncated=stdout.truncated or stderr.truncated,
            restarted=ending.restarted,
            limit=limit,
            network_errors=network_errors or UNSET,
        )

    async def save(self, not_saved: list[str]) -> dict[str, bytes]:
        states = {}
        for name in list(self._locks):
            with await self._box.open(saved_state.save_shell, name) as channel:
                if state := await receive_state(channel):
                    states[name] = state
                unsaved = await channel.result()
            if unsaved.busy:
                not_saved.append(
                    f"the command running in shell {name!r}, and all of that shell's state "
                    "but the directory and exports that it had before"
                )
            if unsaved.has_background_processes:
                not_saved.append(f"the background processes of shell {name!r}")
        return states

    async def restore(self, states: dict[str, bytes]) -> None:
        for name, state in states.items():
            async with self._lock(name):
                await self._box.call(saved_state.restore_shell, name, state)

    def _lock(self, name: str) -> anyio.Lock:
        if name not in self._locks:
            if len(self._locks) >= MAX_SHELLS:
                raise OverLimit(f"A session may have {MAX_SHELLS} shells. Reuse one's name.")
            self._locks[name] = anyio.Lock(fast_acquire=True)
        return self._locks[name]


def for_bash(command: str) -> bytes:
    """Encode a command, or raise InvalidParams."""
    if "\0" in command:
        raise InvalidParams("`command` holds a NUL character, which bash can't read.")
    return command.encode()


async def receive_output(channel: Channel[object], stdout: Output, stderr: Output) -> None:
    """Read a command's output to its end, skipping a terminal's changes of size."""
    while frame := await channel.next_frame():
        if frame[0] != wire.SIDE:
            await (stderr if frame[0] == wire.STDERR else stdout).write(frame[1])


async def receive_state(channel: Channel[object]) -> bytes:
    """Read what a function of `saved_state` streams."""
    state = bytearray()
    while frame := await channel.next_frame():
        state += frame[1]
        if len(state) > MAX_STATE_MIB << 20:
            raise OverLimit(f"A shell's variables and functions may take {MAX_STATE_MIB} MiB.")
    return bytes(state)
