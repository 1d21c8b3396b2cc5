"""A session's interpreter for one language. The supervisor's `interpreters` is the other half."""

import signal

import anyio
from msgspec import Struct

from sandbox.boxes.limits import LimitName
from sandbox.boxes.link import Channel
from sandbox.server.backends import Box, Unavailable
from sandbox.server.backends.resources.code_executor.languages import Launcher
from sandbox.server.backends.resources.code_executor.outcome import CodeError, CodeResult, Outcome

_COMMAND_NOT_FOUND = 127
_KILLED_BY = {128 + number: number.name for number in signal.Signals}


class _Ending(Struct):
    #: False if the interpreter had ended before it could be given the code.
    began: bool
    timed_out: bool
    #: Set if the interpreter itself has ended.
    exit_code: int | None
    dropped: bool


class Interpreter:
    """Its process starts with the first call, and anew with the first after it has ended."""

    def __init__(self, box: Box, launcher: Launcher) -> None:
        self._box = box
        self._launcher = launcher
        #: The process lives for as long as this is open.
        self._lease: Channel | None = None
        self._loss_untold = False
        self._turn = anyio.Lock(fast_acquire=True)

    def close(self) -> None:
        if self._lease:
            self._lease.close()
            self._lease = None

    async def reset(self) -> None:
        async with self._turn:
            self.close()
            self._loss_untold = False

    async def run(self, code: str, timeout: float, outcome: Outcome) -> CodeResult:
        async with self._turn:
            is_new = self._lease is None
            ending = await self._execute(code, timeout, outcome)
            if not ending.began and not is_new:
                self.close()
                self._loss_untold = True
                ending = await self._execute(code, timeout, outcome)
            if ending.exit_code is not None:
                self.close()
                outcome.error = self._explain_end(ending, outcome)
                self._loss_untold = True
            outcome.truncated |= ending.dropped
            result = await outcome.result(
                timed_out=ending.timed_out,
                restarted=self._loss_untold,
                limit=await self._limit_reached(outcome),
            )
            self._loss_untold = False
            return result

    async def _execute(self, code: str, timeout: float, outcome: Outcome) -> _Ending:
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
                await outcome.take(*frame)
            return await channel.result(_Ending)

    async def _limit_reached(self, outcome: Outcome) -> LimitName | None:
        error = outcome.error
        complaints = str(outcome.stderr) + (f"{error.name}: {error.message}" if error else "")
        if complaints or self._loss_untold:
            return await self._box.limit_reached(complaints)
        return None

    def _explain_end(self, ending: _Ending, outcome: Outcome) -> CodeError:
        program, code = self._launcher.program, ending.exit_code
        if code == _COMMAND_NOT_FOUND and f"exec: {program}: not found" in str(outcome.stderr):
            raise Unavailable(
                f"There is no `{program}` on the PATH of the box's main shell. "
                "Install it there, or use an image that has it."
            )
        if ending.timed_out:
            cause = f"The code ignored the interrupt, so {program} was killed"
        elif code in _KILLED_BY:
            cause = f"{program} was killed by {_KILLED_BY[code]}"
        else:
            cause = f"{program} exited with code {code}"
        message = f"{cause}. Its variables are lost, and the next call starts a new one."
        return CodeError("InterpreterExit", message, "")
