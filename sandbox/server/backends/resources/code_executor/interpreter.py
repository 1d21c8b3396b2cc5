"""A session's interpreter for one language. The supervisor's `interpreters` is the other half."""

import signal

import anyio
from msgspec import Struct

from sandbox.boxes.limits import LimitName
from sandbox.boxes.link import Channel
from sandbox.server.backends import Box, Unavailable
from sandbox.server.backends.resources.code_executor.languages import Launcher
from sandbox.server.backends.resources.code_executor.result_builder import (
    CodeError,
    CodeResult,
    ResultBuilder,
)

_COMMAND_NOT_FOUND = 127
_KILLED_BY = {128 + number: number.name for number in signal.Signals}


class _RunStatus(Struct):
    #: False if the interpreter had ended before it could be given the code.
    began: bool
    timed_out: bool
    #: Set if the interpreter itself has ended.
    exit_code: int | None
    dropped: bool


class Interpreter:
    """A handle on an interpreter process, which `run` starts, and starts again if it has exited."""

    def __init__(self, box: Box, launcher: Launcher) -> None:
        self._box = box
        self._launcher = launcher
        #: The process lives for as long as this is open.
        self._lease: Channel | None = None
        self._restart_unreported = False
        self._lock = anyio.Lock(fast_acquire=True)

    def close(self) -> None:
        """Kill the process and all that it started."""
        if self._lease:
            self._lease.close()
            self._lease = None

    async def reset(self) -> None:
        async with self._lock:
            self.close()
            self._restart_unreported = False

    async def run(self, code: str, timeout: float, builder: ResultBuilder) -> CodeResult:
        """Run one cell, after any earlier ones."""
        async with self._lock:
            is_new = self._lease is None
            status = await self._execute(code, timeout, builder)
            if not status.began and not is_new:
                self.close()
                self._restart_unreported = True
                status = await self._execute(code, timeout, builder)
            if status.exit_code is not None:
                self.close()
                builder.error = self._exit_error(status, builder)
                self._restart_unreported = True
            builder.truncated |= status.dropped
            result = await builder.result(
                timed_out=status.timed_out,
                restarted=self._restart_unreported,
                limit=await self._limit_reached(builder),
            )
            self._restart_unreported = False
            return result

    async def _execute(self, code: str, timeout: float, builder: ResultBuilder) -> _RunStatus:
        launcher = self._launcher
        if self._lease is None:
            self._lease = await self._box.open(
                "interpreters.keep",
                name=launcher.program,
                argv=launcher.argv,
                source=launcher.runner,
            )
            try:
                with self._box.naming_limits():
                    await self._lease.message(str)
            except BaseException:
                self.close()
                raise
        with await self._box.open(
            "interpreters.run", name=launcher.program, code=code.encode(), timeout=timeout
        ) as channel:
            while frame := await channel.next_frame():
                await builder.take(*frame)
            return await channel.result(_RunStatus)

    async def _limit_reached(self, builder: ResultBuilder) -> LimitName | None:
        error = builder.error
        error_output = str(builder.stderr) + (f"{error.name}: {error.message}" if error else "")
        if error_output or self._restart_unreported:
            return await self._box.limit_reached(error_output)
        return None

    def _exit_error(self, status: _RunStatus, builder: ResultBuilder) -> CodeError:
        program, code = self._launcher.program, status.exit_code
        if code == _COMMAND_NOT_FOUND and f"exec: {program}: not found" in str(builder.stderr):
            raise Unavailable(
                f"There is no `{program}` on the PATH of the box's main shell. "
                "Install it there, or use an image that has it."
            )
        if status.timed_out:
            cause = f"The code ignored the interrupt, so {program} was killed"
        elif code in _KILLED_BY:
            cause = f"{program} was killed by {_KILLED_BY[code]}"
        else:
            cause = f"{program} exited with code {code}"
        message = f"{cause}. Its variables are lost, and the next call starts a new one."
        return CodeError("InterpreterExit", message, "")
