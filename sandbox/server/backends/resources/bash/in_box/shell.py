"""Named shells that keep their state from one command to the next.

Each command gets pipes of its own. A job that it leaves in the background keeps those, and what
it prints later is thrown away, so it can never show in another command's result.
"""

from __future__ import annotations

import os
import time

from sandbox.in_box import Channel, Record, loop, memory_files, piped, proctable, wire

from . import shell_script
from .bash_process import Bash
from .lock import Lock

IMPORT_AHEAD = True

TIMED_OUT_STATUS = 124
#: How long output is awaited after a command, while something still holds its pipes. That may be
#: a background job, which must not delay the result, or the likes of `> >(tee log)`.
STRAGGLER_SECONDS, _SUBSTITUTION_SECONDS = 0.02, 1.0


class Ending(Record):
    """How a command ended."""

    exit_code: int
    cwd: str
    timed_out: bool
    restarted: bool


class Shell:
    """A named shell. It outlives its bash: after `exit`, a new one takes up the saved state."""

    def __init__(self) -> None:
        self.lock = Lock()
        #: The box's variables when it started.
        self.environment = dict(os.environb)
        #: Every bash so far. Their background jobs stay in their sessions.
        self.leaders: list[int] = []
        self.state, self._command = memory_files.create(), memory_files.create()
        self.bash = self._start_bash()
        #: Whether it has yet to read ~/.bashrc. One that takes up a saved state never does.
        self.is_new = True

    async def start_up(self) -> None:
        """Read ~/.bashrc before the first command. The lock must be held."""
        try:
            if self.is_new and has_bashrc():
                await self.bash.run_quietly(shell_script.START_UP)
                await self.restart_if_ended()
        finally:
            self.is_new = False

    async def restart_if_ended(self) -> bool:
        """Replace bash if it has ended, and say whether it had."""
        if not self.bash.process.has_ended():
            return False
        state = memory_files.content(self.state)
        old, self.bash = self.bash, self._start_bash()
        old.close()
        if state:  # which has our functions, and they name the descriptors
            state = state.replace(old.descriptors.encode(), self.bash.descriptors.encode())
            await self.bash.run_quietly(shell_script.restoring(state))
        return True

    def close(self) -> None:
        proctable.kill_sessions(self.leaders)
        self.bash.close()
        os.close(self.state)
        os.close(self._command)

    def _start_bash(self) -> Bash:
        bash = Bash(self.state, self._command)
        self.leaders.append(bash.process.pid)
        return bash


shells: dict[str, Shell] = {}


def has_bashrc() -> bool:
    return os.path.isfile(f"{os.environ['HOME']}/.bashrc")


async def prepare(channel: Channel, name: str) -> None:
    """Start a shell ahead of its first command."""
    shells[name] = Shell()


async def keep(channel: Channel) -> None:
    """Stay open for as long as the shells are wanted, then end them and their jobs."""
    for name, prepared in list(shells.items()):
        if prepared.environment != os.environb:  # the session has chosen its `env` or `cwd` since
            shells.pop(name).close()
    try:
        await loop.wait()
    finally:
        while shells:
            _, shell = shells.popitem()
            shell.lock.when_free(shell.close)


async def run(
    channel: Channel, name: str, command: bytes, stdin: bytes | None, timeout: float
) -> Ending:
    """Stream a command's output, and return how it ended. Closing the channel interrupts it."""
    if name not in shells:
        await prepare(channel, name)
    shell = shells[name]
    await shell.lock.wait()  # an earlier command may still be being interrupted

    async def perform() -> None:
        channel.finish(await _Run(shell, channel).perform(command, stdin, timeout))

    shell.lock.take(perform(), on_failure=channel.fail)
    while True:  # `perform` ends the call, which saves a round of the loop
        await loop.wait()


class _Run:
    """One command in a shell: its pipes, the relay of its output, and its interruption."""

    def __init__(self, shell: Shell, channel: Channel) -> None:
        self._shell = shell
        self._channel = channel
        self._outputs: dict[int, int] = {}  # reading ends, and the kind of frame for each
        self._stdio: list[int] = []  # the command's stdin, stdout and stderr

    async def perform(self, command: bytes, stdin: bytes | None, timeout: float) -> Ending:
        shell = self._shell
        restarted = await shell.restart_if_ended()
        await shell.start_up()
        bash = shell.bash
        if b"trap" in command or b"exec" in command:  # either can disarm our EXIT trap
            await bash.run_quietly(shell_script.SAVE)
        deadline = time.monotonic() + timeout
        try:
            self._open_stdio(stdin)
            finished = await self._follow(command, deadline)
            status = bash.report.status if bash.report else None
            # Under `bash -c`, the end of the command is the end of the shell.
            if finished and (trap := bash.pending_exit_trap()):
                finished = await self._follow(trap, deadline)
            if bash.report is None:
                status = bash.process.exit_code
            if finished:
                self._close_stdio()
                linger = _SUBSTITUTION_SECONDS if b">(" in command else STRAGGLER_SECONDS
                await piped.send_last_output(self._channel, self._outputs, linger)
            else:
                # Read first: what comes later is the noise of processes being killed.
                remains = [
                    (loop.read_now(fd, wire.MAX_PAYLOAD), k) for fd, k in self._outputs.items()
                ]
                await bash.interrupt(list(self._outputs))
                for data, kind in remains:
                    if data:
                        await self._channel.send(data, kind)
        finally:
            self._close_stdio()
            for fd in self._outputs:
                loop.start(piped.discard(fd))
        restarted |= await shell.restart_if_ended()
        return Ending(
            exit_code=(status or 0) if finished else TIMED_OUT_STATUS,
            cwd=shell.bash.report.cwd if shell.bash.report else os.environ["WORKSPACE"],
            timed_out=not finished,
            restarted=restarted,
        )

    def _open_stdio(self, stdin: bytes | None) -> None:
        self._stdio.append(os.dup(0) if stdin is None else memory_files.holding(stdin))
        for kind in (wire.DATA, wire.STDERR):
            # Bash opens the pipe anew, so its end blocks as usual.
            reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            self._outputs[reading] = kind
            self._stdio.append(writing)

    def _close_stdio(self) -> None:
        self._shell.bash.release_stdio()
        while self._stdio:
            os.close(self._stdio.pop())

    async def _follow(self, command: bytes, deadline: float) -> bool:
        """Relay output until the command ends, or say that it must be interrupted."""
        bash, channel = self._shell.bash, self._channel
        bash.begin(command, *self._stdio)
        while not bash.is_done():
            left = deadline - time.monotonic()
            if left <= 0 or channel.closed:
                return False
            # With no room, the pipes fill and the command waits. The clock runs on.
            flowing = channel.has_room()
            ready = await loop.wait(
                lambda: bash.is_done() or channel.closed or channel.has_room() != flowing,  # noqa: B023
                read=[*self._outputs, bash.reports] if flowing else [bash.reports],
                timeout=left,
            )
            for fd in ready:
                if fd == bash.reports:
                    bash.read_report()
                elif channel.has_room() and (data := loop.read_now(fd, wire.CHUNK_BYTES)):
                    channel.send_now(data, self._outputs[fd])
        return True
