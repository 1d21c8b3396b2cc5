"""A session's interpreter for one language. `in_box.service` is its other half."""

import signal

import anyio

from sandbox.server.backends import Box, Channel, LimitName, Unavailable
from sandbox.server.backends.resources.code_executor.in_box import service
from sandbox.server.backends.resources.code_executor.in_box.service import RunStatus
from sandbox.server.backends.resources.code_executor.languages import Launcher
from sandbox.server.backends.resources.code_executor.result_builder import (
    CodeError,
    CodeResult,
    ResultBuilder,
)

_COMMAND_NOT_FOUND = 127
_KILLED_BY = {128 + number: number.name for number in signal.Signals}


class Interpreter:
    """A handle on an interpreter process, which `run` starts, and starts again if it has exited."""

    def __init__(self, box: Box, launcher: Launcher) -> None:
        self._box = box
        self._launcher = launcher
        #: The call to `service.start`. The process lives for as long as it is open.
        self._process: Channel | None = None
        self._restart_unreported = False
        self._lock = anyio.Lock(fast_acquire=True)

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def close(self) -> None:
        """Kill the process and all that it started."""
        if self._process:
            self._process.close()
            self._process = None

    async def reset(self) -> None:
        async with self._lock:
            self.close()
            self._restart_unreported = False

    async def run(self, code: str, timeout: float, builder: ResultBuilder) -> CodeResult:
        """Run one cell, after any earlier ones."""
        async with self._lock:
            is_new = self._process is None
            status = await self._execute(code, timeout, builder)
            if not status.began and not is_new:
                self.close()
                self._restart_unreported = True
                status = await self._execute(code, timeout, builder)
            await builder.stdout.finish(self._box)
            await builder.stderr.finish(self._box)
            if status.exit_code is not None:
                self.close()
                builder.error = self._exit_error(status, builder)
                self._restart_unreported = True
            builder.truncated |= status.dropped
            result = await builder.result(
                timed_out=status.timed_out,
                restarted=self._restart_unreported,
                limit=await self._limit_reached(builder),
                network_errors=await self._box.network_errors(code if builder.error else ""),
            )
            self._restart_unreported = False
            return result

    async def _execute(self, code: str, timeout: float, builder: ResultBuilder) -> RunStatus:
        launcher = self._launcher
        if self._process is None:
            process = await self._box.open(service.start, launcher.argv, launcher.runner)
            await process.first_message(str)
            self._process = process
        with await self._box.open(service.run, launcher.program, code.encode(), timeout) as channel:
            while frame := await channel.next_frame():
                await builder.take(*frame)
            return await channel.result()

    async def _limit_reached(self, builder: ResultBuilder) -> LimitName | None:
        error = builder.error
        error_output = str(builder.stderr) + (f"{error.name}: {error.message}" if error else "")
        if error_output or self._restart_unreported:
            return await self._box.limit_reached(error_output)
        return None

    def _exit_error(self, status: RunStatus, builder: ResultBuilder) -> CodeError:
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
