"""A session's jobs. Their output stays in the box, with `in_box.jobs`."""

import shlex
from dataclasses import dataclass

import anyio
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from sandbox.content.command_output import CommandOutput
from sandbox.content.text import Output, shorten
from sandbox.server.backends import (
    DEFAULT_ENV,
    Box,
    BoxError,
    Channel,
    Emit,
    InvalidParams,
    LimitName,
    OverLimit,
    ToolError,
)
from sandbox.server.backends.resources.bash.in_box import job_output, jobs, saved_state
from sandbox.server.backends.resources.bash.screen import Screen
from sandbox.server.backends.resources.bash.shells import for_bash, receive_output, receive_state

MAX_JOBS = 64
_WATCH_INTERVAL = 0.5
_LISTED_COMMAND_CHARS, _NAMED_COMMAND_CHARS = 1000, 80

#: The defaults that assume nobody is there to answer. On a terminal, somebody is.
_UNATTENDED = (
    *("TERM", "PAGER", "GIT_PAGER", "EDITOR", "GIT_EDITOR"),
    *("GIT_TERMINAL_PROMPT", "DEBIAN_FRONTEND", "PIP_NO_INPUT"),
)
_TERMINAL_SETUP = "\n".join(
    [
        *(f"[[ ${v} == {shlex.quote(DEFAULT_ENV[v])} ]] && unset {v}" for v in _UNATTENDED),
        "export TERM=${TERM:-xterm-256color}",
    ]
)
_INTERACTIVE_BASH = r"""PS1='\w\$ ' exec "$BASH" """


class Started(Struct):
    job: int


class JobOutput(Struct):
    stdout: str
    stderr: str
    running: bool
    exit_code: int | None
    matched: bool
    timed_out: bool
    dropped: int
    truncated: bool
    screen: str | None
    limit: LimitName | None
    #: Why connections out of the box have failed. Absent if none has.
    network_errors: list[str] | UnsetType = UNSET


class Stopped(Struct):
    exit_code: int


class JobSummary(Struct, omit_defaults=True):
    job: int
    command: str | None
    pty: bool
    running: bool
    exit_code: int | None
    #: The size of its terminal, if it has one.
    rows: int | None = None
    cols: int | None = None


class JobList(Struct):
    jobs: list[JobSummary]


class SavedJob(Struct):
    """All that it takes to start a job again."""

    command: str | None
    #: Its terminal's rows and columns, if it has one.
    size: tuple[int, int] | None
    #: The main shell's directory and exports when it first started.
    state: bytes


class SavedJobs(Struct):
    jobs: dict[int, SavedJob]
    last_number: int


@dataclass
class _Job:
    #: The job lives, and its output is kept, for as long as this is open.
    lease: Channel[None]
    command: str | None
    screen: Screen | None
    #: Set if it is to be restarted after a checkpoint.
    saved: SavedJob | None
    #: How far it has been read. Kept on this side, so that a cancelled read loses nothing.
    position: int = 0
    end_was_read: bool = False


class Jobs:
    """Starts, reads and ends a session's jobs, and remembers how far each has been read."""

    def __init__(self, box: Box, result_chars: int) -> None:
        self._box = box
        self._result_chars = result_chars
        self._jobs: dict[int, _Job] = {}
        self._last_number = 0
        self._starting = 0

    def close(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].lease.close()

    async def start(
        self, command: str | None, size: tuple[int, int] | None, restart: bool
    ) -> Started:
        """Start a job, on a terminal if it has a `size` in rows and columns."""
        for_bash(command or "")  # so that a bad command costs no older job its place
        await self._make_room()
        number = self._last_number = self._last_number + 1
        self._starting += 1
        try:
            saved = None
            if restart:
                with await self._box.open(saved_state.save_exports) as channel:
                    saved = SavedJob(command, size, await receive_state(channel))
            await self._launch(number, command, size, saved)
        finally:
            self._starting -= 1
        return Started(number)

    async def save(self, not_saved: list[str]) -> SavedJobs:
        """Keep the running jobs that are to be restarted, and name the other running ones."""
        kept = {}
        for number, status in (await self._statuses() if self._jobs else {}).items():
            job = self._jobs[number]
            if status.has_processes and job.saved:
                kept[number] = replace(job.saved, size=job.screen.size if job.screen else None)
            elif status.has_processes:
                command = (job.command or "bash")[:_NAMED_COMMAND_CHARS]
                not_saved.append(f"job {number} ({command}), started without `restart`")
        return SavedJobs(kept, self._last_number)

    async def restore(self, saved: SavedJobs) -> None:
        self._last_number = saved.last_number
        for number, job in saved.jobs.items():
            await self._launch(number, job.command, job.size, job)

    async def read(
        self, number: int, pattern: str | None, timeout: float, screen: bool
    ) -> JobOutput:
        job = self._find(number)
        terminal = self._terminal(number) if screen else None
        stdout = CommandOutput("stdout", None, self._result_chars)
        stderr = CommandOutput("stderr", None, self._result_chars)
        with await self._box.open(
            job_output.read, number, job.position, pattern, timeout, settle=screen
        ) as channel:
            await receive_output(channel, stdout, stderr)
            reading = await channel.result()
        await stdout.finish(self._box)
        await stderr.finish(self._box)
        picture = await terminal.text() if terminal else None
        running = reading.exit_code is None
        limit = None
        if str(stderr) or (reading.exit_code and not job.end_was_read):
            limit = await self._box.limit_reached(str(stdout if job.screen else stderr))
        network_errors = await self._box.network_errors(str(stderr) if reading.exit_code else "")
        job.position = max(job.position, reading.position)
        job.end_was_read |= not running
        return JobOutput(
            stdout=str(stdout),
            stderr=str(stderr),
            running=running,
            exit_code=reading.exit_code,
            matched=reading.matched,
            timed_out=running and timeout > 0 and not reading.matched,
            dropped=reading.dropped,
            truncated=stdout.truncated or stderr.truncated,
            screen=picture,
            limit=limit,
            network_errors=network_errors or UNSET,
        )

    async def attach(self, number: int, emit: Emit) -> jobs.Attached:
        self._find(number)
        with await self._box.open(jobs.attach, number) as channel:
            await receive_output(channel, Output("stdout", emit), Output("stderr", emit))
            return await channel.result()

    async def write(self, number: int, data: str, eof: bool) -> None:
        self._find(number)
        await self._box.call(jobs.write, number, data.encode(), eof)

    async def resize(self, number: int, cols: int, rows: int) -> None:
        screen = self._terminal(number)
        await self._box.call(jobs.resize, number, rows=rows, cols=cols)
        screen.size = (rows, cols)

    async def stop(self, number: int) -> Stopped:
        self._find(number)
        return Stopped(await self._box.call(jobs.stop, number))

    async def summarize(self) -> JobList:
        summaries = []
        for number, status in (await self._statuses()).items():
            job, code = self._jobs[number], status.exit_code
            size = job.screen.size if job.screen else ()
            summaries.append(JobSummary(number, job.command, bool(size), code is None, code, *size))
        return JobList(summaries)

    async def watch(self, emit: Emit) -> None:
        sent = None
        while True:
            if (listed := await self.summarize()) != sent:
                await emit("jobs", sent := listed)
            await anyio.sleep(_WATCH_INTERVAL)

    async def _launch(
        self, number: int, command: str | None, size: tuple[int, int] | None, saved: SavedJob | None
    ) -> None:
        script = for_bash(_INTERACTIVE_BASH if command is None else command)
        setup = _TERMINAL_SETUP.encode() if size else b""
        state = saved.state if saved else None
        lease = await self._box.open(jobs.keep, number, script, setup, size and list(size), state)
        try:
            await lease.first_message(str)
        except BoxError as error:  # such as the shell's directory having been deleted
            raise ToolError(f"The job could not start: {error}") from None
        listed = command and shorten(command, _LISTED_COMMAND_CHARS)
        screen = Screen(self._box, number, *size) if size else None
        self._jobs[number] = _Job(lease, listed, screen, saved)

    async def _make_room(self) -> None:
        """Forget the oldest job that has no process left, if there are too many."""
        if len(self._jobs) + self._starting < MAX_JOBS:
            return
        statuses = await self._statuses()
        over = [number for number in statuses if not statuses[number].has_processes]
        if over:
            self._jobs.pop(over[0]).lease.close()
        if len(self._jobs) + self._starting >= MAX_JOBS:
            raise OverLimit(f"A session may run {MAX_JOBS} jobs at once. End one with bash:stop.")

    async def _statuses(self) -> dict[int, jobs.Status]:
        statuses = await self._box.call(jobs.statuses)
        return {number: statuses[number] for number in sorted(self._jobs.keys() & statuses)}

    def _find(self, number: int) -> _Job:
        if number not in self._jobs:
            raise InvalidParams(f"There is no job {number}. bash:jobs lists those there are.")
        return self._jobs[number]

    def _terminal(self, number: int) -> Screen:
        if screen := self._find(number).screen:
            return screen
        raise InvalidParams(f"Job {number} has no terminal. Start one with `pty: true`.")
