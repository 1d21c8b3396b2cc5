"""The `bash:*` tools. `shells`, `jobs` and `execution` do the work."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from sandbox.content.text import RESULT_CHARS, ResultChars
from sandbox.server.backends import (
    NOT_FOR_MODELS,
    Backend,
    Box,
    Emit,
    Section,
    Timeout,
    tool,
)
from sandbox.server.backends.resources.bash.execution import (
    Command,
    Encoding,
    ExecResult,
    Executions,
)
from sandbox.server.backends.resources.bash.in_box import shell
from sandbox.server.backends.resources.bash.in_box.jobs import Attached
from sandbox.server.backends.resources.bash.jobs import (
    JobList,
    JobOutput,
    Jobs,
    SavedJobs,
    Started,
    Stopped,
)
from sandbox.server.backends.resources.bash.screen import MAX_COLS, MAX_ROWS
from sandbox.server.backends.resources.bash.shells import RunResult, Shells
from schemas.programs import Argument, Environment, PathName, UserName
from schemas.rpc import Id

PATTERN_TIMEOUT = 30

Cols = Annotated[int, Meta(ge=1, le=MAX_COLS)]
Rows = Annotated[int, Meta(ge=1, le=MAX_ROWS)]


class BashSettings(Section, frozen=True):
    default_timeout: Timeout = 120
    result_chars: ResultChars = RESULT_CHARS


class SavedBash(Struct):
    shells: dict[str, bytes]
    jobs: SavedJobs


class BashBackend(Backend):
    """Shells, jobs and terminals. A session has its `Shells`, `Jobs` and `Executions`."""

    name, description, version = "bash", "Shells, jobs and terminals in the session's box", "1.0"
    Settings = BashSettings
    needs_box = True
    restores_first = True  # other tools use the restarted jobs, and the main shell's exports
    settings: BashSettings

    async def prepare_box(self, box: Box) -> None:
        await box.call(shell.prepare, "main")

    async def initialize(self, worker_id: str, config: dict[str, Any], box: Box) -> dict[str, Any]:
        return {
            "shells": Shells(box, self.settings.result_chars),
            "jobs": Jobs(box, self.settings.result_chars),
            "executions": Executions(box),
            "lease": await box.open(shell.keep),
        }

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        session_info["jobs"].close()
        session_info["lease"].close()

    async def checkpoint(
        self, worker_id: str, session_info: dict[str, Any], not_saved: list[str]
    ) -> SavedBash:
        shells = await session_info["shells"].save(not_saved)
        return SavedBash(shells, await _jobs(session_info).save(not_saved))

    async def restore(self, worker_id: str, session_info: dict[str, Any], state: SavedBash) -> None:
        await session_info["shells"].restore(state.shells)
        await _jobs(session_info).restore(state.jobs)

    @tool("bash:run", concurrent=True, secret_input=("stdin",))
    async def run(
        self,
        command: str,
        timeout: Timeout | None = None,
        stdin: str | None = None,
        shell: Annotated[str, Meta(min_length=1, max_length=64)] = "main",
        stream: Annotated[bool, NOT_FOR_MODELS] = True,
        raw: Annotated[bool, NOT_FOR_MODELS] = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> RunResult:
        """Run a command in a persistent bash, and return its output and exit code.

        The directory, variables and functions carry over. There is no terminal. Long output is cut,
        and saved in a file.

        Args:
            command: As for `bash -c`. It may have many lines.
            timeout: Seconds until its processes are killed, by default 120. The shell lives on.
            stdin: Text for it to read. By default there is none.
            shell: Each name has its own state, and they run side by side.
            stream: Whether to send `stdout` and `stderr` events as the output comes.
            raw: Keep colour codes and redrawn lines in the result.
        """
        shells: Shells = session_info["shells"]
        timeout = timeout or self.settings.default_timeout
        return await shells.run(shell, command, stdin, timeout, emit if stream else None, raw)

    @tool("bash:exec", concurrent=True, secret_input=("env", "stdin"), for_models=False)
    async def exec(
        self,
        argv: Annotated[list[Argument], Meta(min_length=1)],
        cwd: PathName | None = None,
        env: Environment | None = None,
        user: UserName | None = None,
        stdin: str = "",
        timeout: Timeout | None = None,
        encoding: Encoding = "utf-8",
        stream: bool = False,
        max_output: Annotated[int, Meta(ge=0)] | None = None,
        more_stdin: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ExecResult:
        """Run one program, with no shell and nothing of the shells' state.

        What it leaves running in the background lives on. A program that can't be started has the
        exit code 127 if it is missing, and otherwise 126.

        Args:
            argv: The program, which is looked for on PATH, and its arguments.
            cwd: Absolute, or from the session's.
            env: Variables to add to the box's.
            user: A name or a number, with an optional `:group`. By default, the session's.
            stdin: Its input.
            timeout: Seconds until it is killed, with all that it started. By default, no limit.
            encoding: How `stdin` and the output are written. With base64, any bytes pass exactly.
            stream: Send the output as `stdout` and `stderr` events instead, so that it need not
                fit a frame.
            max_output: How many bytes to keep, of stdout and of stderr each.
            more_stdin: Keep its input open after `stdin`, for bash:feed.
        """
        executions: Executions = session_info["executions"]
        return await executions.run(
            Command(argv, cwd, env or {}, user, timeout),
            emit,
            stdin=stdin,
            more_stdin=more_stdin,
            encoding=encoding,
            stream=stream,
            max_output=max_output,
        )

    @tool("bash:feed", concurrent=True, secret_input=("data",), for_models=False)
    async def feed(
        self,
        call: Id,
        data: str = "",
        eof: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> dict[str, bool]:
        """Give more input to a bash:exec. `open` is false if that had stopped taking any.

        It waits while the program is behind. Pieces keep their order, so several may be in flight.

        Args:
            call: The id of a bash:exec with `more_stdin`, on this socket.
            data: The next piece, in that call's `encoding`.
            eof: Whether it is the last.
        """
        executions: Executions = session_info["executions"]
        return {"open": await executions.feed(emit.connection, call, data, eof)}

    @tool("bash:start", concurrent=True)
    async def start(
        self,
        command: str | None = None,
        pty: bool | None = None,
        cols: Cols = 80,
        rows: Rows = 24,
        restart: Annotated[bool, NOT_FOR_MODELS] = False,
        *,
        session_info: dict[str, Any],
    ) -> Started:
        """Start a job in the background, such as a server or an interactive program.

        It has the main shell's directory and exported variables. Follow it with bash:read.

        Args:
            command: By default an interactive bash.
            pty: Give it a terminal, as REPLs, editors and prompts need. Only the interactive bash
                has one by default.
            cols: The terminal's width.
            rows: Its height.
            restart: Start it again in forks, and after session:restore.
        """
        pty = command is None if pty is None else pty
        return await _jobs(session_info).start(command, (rows, cols) if pty else None, restart)

    @tool("bash:read", concurrent=True, read_only=True)
    async def read(
        self,
        job: int,
        pattern: Annotated[str, Meta(min_length=1, max_length=4096)] | None = None,
        timeout: Annotated[float, Meta(ge=0, le=604_800)] | None = None,
        screen: bool = False,
        *,
        session_info: dict[str, Any],
    ) -> JobOutput:
        """Return what a job has printed since the last read, and whether it still runs.

        It waits until the pattern appears, the job ends or the timeout passes. `dropped` counts
        older characters that were no longer kept.

        Args:
            job: What bash:start returned.
            pattern: A Python regular expression, in which `^` and `$` match at each line.
            timeout: Seconds: by default 30 with a pattern, and otherwise 0.
            screen: Also return what its terminal shows now, for programs such as vim and top.
        """
        if timeout is None:
            timeout = PATTERN_TIMEOUT if pattern else 0
        return await _jobs(session_info).read(job, pattern, timeout, screen)

    @tool("bash:attach", concurrent=True, read_only=True, endless=True)
    async def attach(self, job: int, *, session_info: dict[str, Any], emit: Emit) -> Attached:
        """Stream a job's output as `stdout` and `stderr` events until it ends, the kept part first.

        Escape sequences are left in, for a terminal to draw. Cancelling the call leaves the job
        running. To get output in a result, use bash:read.

        Args:
            job: What bash:start returned.
        """
        return await _jobs(session_info).attach(job, emit)

    @tool("bash:input", concurrent=True, secret_input=True)
    async def input(
        self, job: int, data: str = "", eof: bool = False, *, session_info: dict[str, Any]
    ) -> dict[str, Any]:
        r"""Type into a job. It returns at once: see the effect with bash:read.

        Args:
            job: What bash:start returned.
            data: Exact text, so end a line with "\n". On a terminal, Enter is "\r", Ctrl-C "\u0003"
                and the up arrow "\u001b[A".
            eof: End the input, as Ctrl-D does.
        """
        await _jobs(session_info).write(job, data, eof)
        return {}

    @tool("bash:resize", concurrent=True, for_models=False)
    async def resize(
        self, job: int, cols: Cols, rows: Rows, *, session_info: dict[str, Any]
    ) -> dict[str, Any]:
        """Change the size of a job's terminal.

        Args:
            job: What bash:start returned.
            cols: The width in characters.
            rows: The height in lines.
        """
        await _jobs(session_info).resize(job, cols, rows)
        return {}

    @tool("bash:stop", concurrent=True)
    async def stop(self, job: int, *, session_info: dict[str, Any]) -> Stopped:
        """End a job and the processes that it started. Its output can still be read.

        Args:
            job: What bash:start returned.
        """
        return await _jobs(session_info).stop(job)

    @tool("bash:jobs", concurrent=True, read_only=True)
    async def jobs(self, *, session_info: dict[str, Any]) -> JobList:
        """List the session's jobs, running and ended, oldest first."""
        return await _jobs(session_info).summarize()

    @tool("bash:watch", concurrent=True, read_only=True, endless=True)
    async def watch(self, *, session_info: dict[str, Any], emit: Emit) -> None:
        """Stream bash:jobs' result as `jobs` events until cancelled: now, and when it changes."""
        await _jobs(session_info).watch(emit)


def _jobs(session_info: dict[str, Any]) -> Jobs:
    jobs: Jobs = session_info["jobs"]
    return jobs
