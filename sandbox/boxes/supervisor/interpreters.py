"""Interpreters that keep their variables from one piece of code to the next.

Beside stdout and stderr, each has these descriptors:

    3  source      The program that serves all this.
    4  requests    A call's number (1 byte), a length (4) and that much code.
    5  notes       Values, errors and images, which go to the gateway as they are.
    6  done        One byte when the code has ended and all that it printed has been written.
    7  interrupts  The number of a call to abandon.
"""

from __future__ import annotations

import os
import time

from sandbox.in_box import Channel, loop, memory_files, proctable, wire
from sandbox.server.backends.resources.bash.in_box import main_shell
from sandbox.server.backends.resources.bash.in_box.lock import Lock
from sandbox.server.backends.resources.bash.in_box.transcript import Follower, Transcript

#: Seconds that interrupted code has to end, before its interpreter is killed.
GRACE = 3
_INTERRUPT_EVERY = 0.5
#: Room for the last words of interrupted code, which must not have to wait for a slow client.
_SLACK_WHEN_INTERRUPTED = 8 * 1024 * 1024
_SIGKILL, _SIGTERM = 9, 15


class Interpreter:
    def __init__(self, argv: list[str], source: bytes, exports: bytes) -> None:
        self.turn = Lock()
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
        number = _SIGTERM
        for _ in range(int(GRACE / _INTERRUPT_EVERY)):
            try:
                os.write(self._interrupts, bytes([self._call]))
            except OSError:
                break
            proctable.send_signal(self._processes_since(began), number)
            number = _SIGKILL
            if await self._finish(_INTERRUPT_EVERY):
                proctable.send_signal(self._processes_since(began), _SIGKILL)
                return
        self.kill()
        await loop.wait(self.process.has_ended)

    def _processes_since(self, began: tuple[int, int]) -> list[int]:
        table = proctable.process_table()
        me, leader = os.getpid(), self.process.pid
        roots = [
            entry.pid
            for entry in table
            if (entry.started, entry.pid) > began
            and entry.pid != leader
            and (entry.parent == leader or (entry.parent == me and entry.session == leader))
        ]
        return proctable.with_descendants(roots, table)


_loadavg = os.open("/proc/loadavg", os.O_RDONLY)


def _now() -> tuple[int, int]:
    """The clock tick and the latest pid, by which later processes are told from earlier ones."""
    return proctable.ticks_since_boot(), int(os.pread(_loadavg, 128, 0).split()[-1])


_interpreters: dict[str, Interpreter] = {}


async def keep(channel: Channel, name: str, argv: list[str], source: bytes) -> None:
    """Start an interpreter and say so. Closing the channel ends it and all that it started."""
    _, exports = await main_shell.main_shell_state()
    interpreter = _interpreters[name] = Interpreter(argv, source, exports)
    try:
        await channel.tell("started")
        await loop.wait(interpreter.process.has_ended)
        interpreter.kill()  # now, as its pid may be another's later
        await loop.wait()
    finally:
        del _interpreters[name]
        if not interpreter.process.has_ended():
            interpreter.kill()
        interpreter.turn.when_free(interpreter.close)


async def run(channel: Channel, name: str, code: bytes, timeout: float) -> dict[str, object]:
    """Stream some code's output and notes, and return how it ended. Closing interrupts it."""
    interpreter = _interpreters[name]
    await interpreter.turn.wait()  # for the interrupting of code whose caller has left
    began = not interpreter.process.has_ended()
    transcript = interpreter.transcript
    follower = Follower(transcript, interpreter.position)
    ending: dict[str, object] = {}

    async def perform() -> None:
        interrupted = await interpreter.execute(code, timeout, channel, follower)
        transcript.catch_up()
        interpreter.position = transcript.end
        ending.update(
            began=began,
            timed_out=interrupted,
            exit_code=interpreter.process.exit_code,
            dropped=follower.missed > 0,
        )

    with follower:
        interpreter.turn.take(perform(), on_failure=channel.fail)
        await follower.relay(channel, lambda: bool(ending))
    interpreter.position = follower.position
    return ending
