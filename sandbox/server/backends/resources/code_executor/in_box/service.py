"""The supervisor's side of `code:*`: starting interpreters, feeding them code and interrupting it.

Beside stdout and stderr, an interpreter has these descriptors:

    3  source      The runner, which the interpreter's loader reads and runs.
    4  requests    A call's number (1 byte), a length (4) and that much code.
    5  notes       The side channel of values, errors and images, relayed to the gateway as it is.
    6  done        One byte when the code has ended and all that it printed has been written.
    7  interrupts  The number of a call to abandon.
"""

from __future__ import annotations

import os
import time

from sandbox.in_box import Channel, Record, children, loop, memory_files, proctable, wire
from sandbox.in_box.proctable import SIGKILL, SIGTERM
from sandbox.server.backends.resources.bash.in_box import main_shell
from sandbox.server.backends.resources.bash.in_box.lock import Lock
from sandbox.server.backends.resources.bash.in_box.transcript import Follower, Transcript

#: Seconds that interrupted code has to end, before its interpreter is killed.
GRACE = 3
_INTERRUPT_EVERY = 0.5
#: Extra buffer for the output of interrupted code, so that a slow client can't delay its end.
_SLACK_WHEN_INTERRUPTED = 8 * 1024 * 1024

#: Goes before the loader. It must run on any Python 3, and takes the command of another.
_IF_TOO_OLD = """\
import os,sys
if sys.version_info<(3,8):
 os.write(2,("[python3 is %d.%d here, and cells need 3.8. So they run on another Python, which "
  "lacks its packages. To use those, run python3 in the shell.]\\n"%sys.version_info[:2]).encode())
 other={other!r}
 os.execv(other[0],other+["-E"]+open("/proc/self/cmdline").read().split("\\0")[1:-1])
"""

_loadavg = 0


class RunStatus(Record):
    """How a run ended."""

    #: False if the interpreter had exited before it could be given the code.
    began: bool
    timed_out: bool
    #: Set if the interpreter itself has exited.
    exit_code: int | None
    #: Whether some output was lost, as nobody read it in time.
    dropped: bool


class Interpreter:
    """An interpreter's process, and our ends of its pipes."""

    def __init__(self, argv: tuple[str, ...], source: bytes, exports: bytes) -> None:
        self.lock = Lock()
        #: How much of the transcript earlier calls have dealt with.
        self.position = 0
        self._call = 0
        self._done = True
        self._ours: list[int] = []
        theirs: list[int] = []
        try:
            for they_write in (True, True, False, True, True, False):
                reading, writing = os.pipe()
                theirs.append(writing if they_write else reading)
                self._ours.append(reading if they_write else writing)
                os.set_blocking(self._ours[-1], False)
            theirs.insert(2, memory_files.holding(source))
            self.process = main_shell.start_program(argv, exports, [0, *theirs])
        except OSError:
            theirs += self._ours
            raise
        finally:
            for fd in theirs:
                os.close(fd)
        stdout, stderr, self._requests, notes, self._endings, self._interrupts = self._ours
        self.transcript = Transcript({stdout: wire.DATA, stderr: wire.STDERR, notes: wire.MESSAGE})

    def close(self) -> None:
        self.transcript.close()
        for fd in self._requests, self._endings, self._interrupts:
            os.close(fd)

    def kill(self) -> None:
        proctable.kill_sessions([self.process.pid])

    async def execute(
        self, code: bytes, timeout: float, channel: Channel, follower: Follower
    ) -> bool:
        """Run code until it ends, and say whether it had to be interrupted."""
        began = _now()
        self._call, self._done = (self._call + 1) % 256, False
        request = bytes([self._call]) + len(code).to_bytes(4, "big") + code
        sending = self._send(request)
        loop.start(sending)
        try:
            if await self._finish(timeout, channel):
                return False
            follower.slack = _SLACK_WHEN_INTERRUPTED
            await self._interrupt(began)
            return True
        finally:
            loop.cancel(sending)

    async def _send(self, request: bytes) -> None:
        try:
            await loop.write_all(self._requests, request)
        except OSError:  # it has died, which `_finish` is about to see
            return

    async def _finish(self, timeout: float, channel: Channel | None = None) -> bool:
        """Wait for the code to end, or for the channel to close, and say whether it ended."""
        deadline = time.monotonic() + timeout
        listening = [self._endings]

        def give_up() -> bool:
            return self.process.has_ended() or bool(channel and channel.closed)

        while not self._done and not give_up() and (left := deadline - time.monotonic()) > 0:
            if await loop.wait(give_up, read=listening, timeout=left):
                self._done = bool(loop.read_now(self._endings, 64))
                listening = []  # done, or else closed
        return self._done or self.process.has_ended()

    async def _interrupt(self, began: tuple[int, int]) -> None:
        """End the code and the processes that it started. Those of earlier calls live on."""
        number = SIGTERM
        for _ in range(int(GRACE / _INTERRUPT_EVERY)):
            try:
                os.write(self._interrupts, bytes([self._call]))
            except OSError:
                break
            proctable.send_signal(self._processes_since(began), number)
            number = SIGKILL
            if await self._finish(_INTERRUPT_EVERY):
                proctable.send_signal(self._processes_since(began), SIGKILL)
                return
        self.kill()
        await loop.wait(self.process.has_ended)

    def _processes_since(self, began: tuple[int, int]) -> list[int]:
        leader = self.process.pid
        return proctable.started_since(began, leader, lambda orphan: orphan.session == leader)


def _now() -> tuple[int, int]:
    """The clock tick and the latest pid, by which later processes are told from earlier ones."""
    global _loadavg
    _loadavg = _loadavg or os.open("/proc/loadavg", os.O_RDONLY)  # kept open, for speed
    return proctable.ticks_since_boot(), int(os.pread(_loadavg, 128, 0).split()[-1])


#: By the name of their program.
_interpreters: dict[str, Interpreter] = {}


async def start(channel: Channel, argv: tuple[str, ...], source: bytes) -> None:
    """Start an interpreter and say so. Closing the channel ends it and all that it started."""
    _, exports = await main_shell.main_shell_state()
    if argv[0] == "python3":
        argv = (*argv[:-1], _IF_TOO_OLD.format(other=children.own_python()) + argv[-1])
    interpreter = _interpreters[argv[0]] = Interpreter(argv, source, exports)
    try:
        await channel.tell("started")
        await loop.wait(interpreter.process.has_ended)
        interpreter.kill()  # now, as its pid may be another's later
        await loop.wait()
    finally:
        del _interpreters[argv[0]]
        if not interpreter.process.has_ended():
            interpreter.kill()
        interpreter.lock.when_free(interpreter.close)


async def run(channel: Channel, program: str, code: bytes, timeout: float) -> RunStatus:
    """Stream some code's output and notes, and return how it ended. Closing interrupts it."""
    interpreter = _interpreters[program]
    await interpreter.lock.wait()  # a cancelled call's code may still be being interrupted
    began = not interpreter.process.has_ended()
    transcript = interpreter.transcript
    follower = Follower(transcript, interpreter.position)
    status: list[RunStatus] = []

    async def perform() -> None:
        interrupted = await interpreter.execute(code, timeout, channel, follower)
        transcript.catch_up()
        interpreter.position = transcript.end
        exit_code = interpreter.process.exit_code
        status.append(RunStatus(began, interrupted, exit_code, dropped=follower.missed > 0))

    with follower:
        interpreter.lock.take(perform(), on_failure=channel.fail)
        await follower.relay(channel, lambda: bool(status))
    interpreter.position = follower.position
    return status[0]
