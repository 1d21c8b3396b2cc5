"""Commands that run in the background, on pipes or on a terminal."""

from __future__ import annotations

import fcntl
import os
import termios
import time

from sandbox.in_box import Channel, OverLimit, Record, ToolError, loop, proctable, wire
from sandbox.in_box.proctable import SIGCONT, SIGHUP, SIGKILL, SIGTERM

from . import main_shell, saved_state, shell_script
from .transcript import Follower, Transcript

MAX_UNREAD_INPUT = 32 * 1024 * 1024
#: The kind of a transcript's piece that holds lines of "ROWS COLS", each a new size.
RESIZED = wire.SIDE

_IUTF8 = 0o40000  # so that Backspace erases a whole character
_STOP_TIMEOUT = 2
#: Linux drops the rest of a longer line, unless the program reads key by key.
_LONGEST_TYPED_LINE = 4095
#: Enter and Ctrl-D send a line. Ctrl-C, Ctrl-U, Ctrl-Z and Ctrl-\ drop it.
_LINE_ENDS = bytes.maketrans(b"\r\x04\x03\x15\x1a\x1c", b"\n" * 6)


class Attached(Record):
    exit_code: int
    dropped: int


class Status(Record):
    exit_code: int | None
    has_processes: bool


class Job:
    """A background command: its process, the input that it has yet to read, and its output."""

    def __init__(self, command: bytes, exports: bytes, cwd: str, size: list[int] | None) -> None:
        self.is_terminal = size is not None
        self.cols = size[1] if size else 0
        #: Set once the job's own process has ended and all that it printed is in the transcript.
        self.exit_code: int | None = None
        #: Whether a process of the job may still live. After that, its pid may be another's.
        self.has_processes = True
        self._unread = bytearray()
        self._input_ends = False
        self._typed = 0  # bytes of the line that the terminal is gathering
        self._child_ends: list[int] = []
        self._input = -1
        sources: dict[int, int] = {}
        try:
            stdio = self._make_terminal(size, sources) if size else self._make_pipes(sources)
            os.set_blocking(self._input, False)
            self._process = main_shell.start(command, exports, cwd, stdio)
        except OSError:
            self._close_descriptors()
            for fd in sources:
                os.close(fd)
            raise
        # A terminal that nobody holds would read as ended, though the job may open it again.
        if not size:
            self._close_child_ends()
        self.transcript = Transcript(sources)

    def has_ended(self) -> bool:
        return self.exit_code is not None

    async def monitor(self) -> None:
        """Feed the job its input until it ends."""
        ended = self._process.has_ended
        while not ended():
            if self._unread:
                await loop.wait(ended, write=[self._input])
                self._write_unread()
            elif self._input_ends and self._input >= 0:
                self._close_input()
            else:
                await loop.wait(
                    lambda: ended() or self._unread or (self._input_ends and self._input >= 0)
                )
        self._unread.clear()
        self._close_descriptors()
        self.transcript.catch_up()
        self.exit_code = self._process.exit_code
        self.processes()

    def write(self, data: bytes, eof: bool) -> None:
        if self._input_ends:
            raise ToolError("The job's input was closed by an earlier `eof`.")
        if len(self._unread) + len(data) > MAX_UNREAD_INPUT:
            limit = f"{MAX_UNREAD_INPUT >> 20} MiB"
            raise OverLimit(f"A job may have {limit} of input that it hasn't read.")
        if self.is_terminal:
            self._count_typed(data)
        self._unread += data
        if eof and self.is_terminal:
            # Ctrl-D ends the input only at the start of a line. Elsewhere it sends the line.
            self._unread += b"\4\4" if self._typed else b"\4"
            self._typed = 0
        else:
            self._input_ends = eof
        self._write_unread()

    def resize(self, rows: int, cols: int) -> None:
        self.transcript.catch_up()
        _set_size(self._input, rows, cols)
        self.cols = cols
        self.transcript.add(RESIZED, f"{rows} {cols}\n")

    def processes(self) -> list[int]:
        if not self.has_processes:
            return []
        table = proctable.process_table()
        members = [entry.pid for entry in table if entry.session == self._process.pid]
        self.has_processes = bool(members)
        return proctable.with_descendants(members, table)

    async def stop(self) -> None:
        processes = self.processes()
        recipients = proctable.as_group(self._process.pid, processes)
        # An interactive shell ignores SIGTERM, and a suspended process acts on nothing.
        for number in [SIGHUP, SIGTERM, SIGCONT] if self.is_terminal else [SIGTERM, SIGCONT]:
            proctable.send_signal(recipients, number)
        deadline = time.monotonic() + _STOP_TIMEOUT
        await loop.wait(self.has_ended, timeout=_STOP_TIMEOUT)
        while (processes := _still_living([*processes, *self.processes()])) and (
            time.monotonic() < deadline
        ):
            await loop.wait(timeout=0.05)
        self._kill()
        proctable.send_signal(processes, SIGKILL)  # with those that left and lost their parent
        await loop.wait(self.has_ended)

    def close(self) -> None:
        self._kill()
        self._close_descriptors()
        self.transcript.close()

    def _kill(self) -> None:
        if self.has_processes:
            proctable.kill_sessions([self._process.pid])

    def _make_pipes(self, sources: dict[int, int]) -> list[int | str]:
        reading, self._input = os.pipe()
        self._child_ends.append(reading)
        for kind in (wire.DATA, wire.STDERR):
            reading, writing = os.pipe()
            sources[reading] = kind
            self._child_ends.append(writing)
        return list(self._child_ends)

    def _make_terminal(self, size: list[int], sources: dict[int, int]) -> list[int | str]:
        self._input, terminal = os.openpty()
        self._child_ends.append(terminal)
        sources[os.dup(self._input)] = wire.DATA
        _set_size(terminal, *size)
        modes = termios.tcgetattr(terminal)
        modes[0] |= _IUTF8
        termios.tcsetattr(terminal, termios.TCSANOW, modes)
        return [os.ttyname(terminal)] * 3

    def _count_typed(self, data: bytes) -> None:
        """Refuse input that would take a line past what the terminal keeps."""
        if not termios.tcgetattr(self._input)[3] & termios.ICANON:
            self._typed = 0
            return
        lengths = [len(line) for line in data.translate(_LINE_ENDS).split(b"\n")]
        lengths[0] += self._typed
        if max(lengths) > _LONGEST_TYPED_LINE:
            raise OverLimit(
                f"Nothing was typed: the terminal would cut a line at {_LONGEST_TYPED_LINE} bytes. "
                "Wait for the program's prompt, or use a file or a job without `pty`.",
            )
        self._typed = lengths[-1]

    def _write_unread(self) -> None:
        try:
            del self._unread[: os.write(self._input, self._unread)]
        except BlockingIOError:
            pass
        except OSError:  # it has closed its stdin
            self._unread.clear()

    def _close_input(self) -> None:
        if self._input >= 0:
            os.close(self._input)
            self._input = -1

    def _close_child_ends(self) -> None:
        while self._child_ends:
            os.close(self._child_ends.pop())

    def _close_descriptors(self) -> None:
        self._close_input()
        self._close_child_ends()


def _still_living(pids: list[int]) -> list[int]:
    living = {entry.pid for entry in proctable.process_table()} if pids else set()
    return [pid for pid in dict.fromkeys(pids) if pid in living]


def _set_size(terminal: int, rows: int, cols: int) -> None:
    size = memoryview(bytearray(8)).cast("H")
    size[0], size[1] = rows, cols
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size.tobytes())


jobs: dict[int, Job] = {}


async def keep(
    channel: Channel,
    job: int,
    command: bytes,
    setup: bytes,
    size: list[int] | None,
    state: bytes | None = None,
) -> None:
    """Start a job and say so. Closing the channel kills the job and forgets it.

    Args:
        setup: Commands to run first.
        size: The rows and columns of its terminal, if it is to have one.
        state: What `saved_state.save_exports` gave, to use in place of the main shell's.
    """
    if state is None:
        cwd, exports = await main_shell.main_shell_state()
    else:  # if the directory has gone, the job's own output says so
        cwd, (directory, exports) = "", saved_state.unpack(state)
        command = b"builtin cd -- %s || builtin exit; %s" % (shell_script.quote(directory), command)
    jobs[job] = Job(command, exports + b"\n" + setup, cwd, size)
    try:
        await channel.tell("started")
        await jobs[job].monitor()
        await loop.wait()
    finally:
        jobs.pop(job).close()


async def attach(channel: Channel, job: int) -> Attached:
    """Stream the kept output, and all that follows until the job ends."""
    followed = jobs[job]
    with Follower(followed.transcript, 0) as follower:
        await follower.relay(channel, followed.has_ended)
    return Attached(followed.exit_code or 0, follower.missed)


async def write(channel: Channel, job: int, data: bytes, eof: bool) -> None:
    _running(job).write(data, eof)


async def resize(channel: Channel, job: int, rows: int, cols: int) -> None:
    _running(job).resize(rows, cols)


async def stop(channel: Channel, job: int) -> int:
    """End a job and its processes, and return its exit code."""
    stopped = jobs[job]
    await stopped.stop()
    return stopped.exit_code or 0


async def statuses(channel: Channel) -> dict[int, Status]:
    return {
        number: Status(job.exit_code, not job.has_ended() or bool(job.processes()))
        for number, job in jobs.items()
    }


def _running(number: int) -> Job:
    job = jobs[number]
    if job.has_ended():
        raise ToolError(f"Job {number} has ended, with exit code {job.exit_code}.")
    return job
