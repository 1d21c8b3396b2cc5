"""One bash process running `shell_script`, and the interruption of its commands."""

from __future__ import annotations

import os
import time

from sandbox.in_box import children, loop, memory_files, proctable, users
from sandbox.in_box.proctable import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

from . import shell_script
from .fd_holder import FdHolder

#: Seconds after an interrupt at which the command's processes are killed, and then bash itself.
_KILL_AFTER, _GIVE_UP_AFTER = 0.3, 1.0


class Report:
    """What bash says when a command has ended."""

    def __init__(self, exit_trap: bytes, status: bytes, cwd: bytes, last_job: bytes) -> None:
        self.exit_trap, self.status, self.cwd = exit_trap, int(status), os.fsdecode(cwd)
        self.last_job = int(last_job)


class Bash:
    """A bash process that runs one command after another.

    A bash that replaces it must get the same two files, as it inherits functions that name them.

    Args:
        state: The memory file where bash saves its directory and variables.
        command: The memory file from which it reads each command.
    """

    def __init__(self, state: int, command: int) -> None:
        self._orders_end, self._orders = os.pipe()
        self.reports, self._reports_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._command = command
        self._holder: FdHolder | None = None
        shared = [self._orders_end, command, self._reports_end, state]
        try:
            if users.acting:
                self._holder = FdHolder(shared, self._orders)
                shared = self._holder.numbers
            #: The directory in which bash opens them.
            self.descriptors = f"/proc/{self._holder.pid if self._holder else os.getpid()}/fd"
            script = shell_script.script(self.descriptors, *shared)
            self.process = children.Child(["bash", "--norc", "-c", script, "bash"])
        except OSError:
            self.close()
            raise
        #: How the last command ended, or None while it runs or if bash died of it.
        self.report: Report | None = None
        self._own_pipes = _name_pipes([self._orders, self.reports])
        self._terminated = False
        self._received = b""
        self._began = (0, 0)

    def close(self) -> None:
        if self._holder:
            self._holder.close()
        for fd in self._orders_end, self._orders, self.reports, self._reports_end:
            os.close(fd)

    def begin(self, command: bytes, stdin: int = 0, stdout: int = 1, stderr: int = 2) -> None:
        """Have bash run a command on three of our descriptors. Ours are /dev/null by default."""
        now = proctable.ticks_since_boot()
        self._began = (now, self.report.last_job if self.report else 0)
        self.report, self._received = None, b""
        memory_files.write(self._command, command + b"\0")
        if not self._holder:
            os.write(self._orders, b"%d %d %d\n" % (stdin, stdout, stderr))
        elif not self._holder.hold([stdin, stdout, stderr]):  # bash is of no use without it
            proctable.send_signal([self.process.pid], SIGKILL)

    def release_stdio(self) -> None:
        """Call this on closing the descriptors that `begin` was given."""
        if self._holder:
            self._holder.hold([])

    def is_done(self) -> bool:
        return self.report is not None or self.process.has_ended()

    def read_report(self) -> None:
        """Read what `reports` holds."""
        self._received += loop.read_now(self.reports, 65536) or b""
        fields = self._received.split(b"\0")
        if len(fields) > 4:
            self.report = Report(*fields[:4])

    async def finish(self, timeout: float) -> bool:
        """Wait for the command to end, and say whether it did."""
        deadline = time.monotonic() + timeout
        while not self.is_done() and (left := deadline - time.monotonic()) > 0:
            if await loop.wait(self.is_done, read=[self.reports], timeout=left):
                self.read_report()
        return self.is_done()

    async def run_quietly(self, command: bytes, stdout: int = 1) -> None:
        """Run a command that should be quick. By default its output is dropped."""
        if not self.process.has_ended():
            self.begin(command, stdout=stdout)
            if not await self.finish(10):
                await self._kill()

    async def output_of(self, command: bytes) -> bytes:
        """Run a command that should be quick, and return its stdout."""
        fd = memory_files.create()
        try:
            await self.run_quietly(command, fd)
            return memory_files.content(fd)
        finally:
            os.close(fd)

    async def interrupt(self, pipes: list[int]) -> None:
        """End the command and its processes. Bash and earlier jobs live on if they can."""
        marks = _name_pipes(pipes)
        began = time.monotonic()
        warned: set[int] = set()
        while (elapsed := time.monotonic() - began) < _GIVE_UP_AFTER:
            # Asked first: once bash is done, it starts nothing that the list could miss.
            done = self.is_done()
            processes = self._processes_of_command(marks) if done else self._halt(marks)
            if done and not processes:
                break
            if elapsed < _KILL_AFTER:
                proctable.send_signal((pid for pid in processes if pid not in warned), SIGTERM)
                warned.update(processes)
            else:
                proctable.send_signal(processes, SIGKILL)
            await (loop.wait(timeout=0.01) if done else self.finish(0.02))
        if not self.is_done():
            await self._kill()
        await self.run_quietly(shell_script.AFTER_INTERRUPT)
        if trap := self.pending_exit_trap():
            await self.run_quietly(trap)

    def pending_exit_trap(self) -> bytes | None:
        """The command that runs the EXIT trap, if the last command left one of its own."""
        report = self.report
        if report is None or report.exit_trap == shell_script.EXIT_TRAP_LISTING:
            return None
        return shell_script.running_exit_trap(report.exit_trap, report.status)

    def _halt(self, pipes: set[str]) -> list[int]:
        """Tell bash to go no further, and list the command's processes as of that moment."""
        bash = self.process.pid
        proctable.send_signal([bash], SIGSTOP)  # or it could begin a substitution as we look
        processes = self._processes_of_command(pipes)
        # A trap waits for the end of the simple command. So killing the inside of
        # `rm -r "dir/$(slow)"` would have bash go on to remove `dir/`. It must end instead.
        expanding = processes and _pipes_held_by(bash) - pipes - self._own_pipes
        number = shell_script.TERMINATE_SIGNAL if expanding else shell_script.INTERRUPT_SIGNAL
        if not self._terminated:
            proctable.send_signal([bash], number)
        self._terminated |= bool(expanding)
        proctable.send_signal([bash], SIGCONT)
        return processes

    async def _kill(self) -> None:
        proctable.send_signal([self.process.pid], SIGKILL)
        await loop.wait(self.process.has_ended)

    def _processes_of_command(self, pipes: set[str]) -> list[int]:
        """Bash's new children, orphans that hold the command's pipes, and their descendants."""
        holder = self._holder and self._holder.pid
        return proctable.started_since(
            self._began,
            self.process.pid,
            lambda orphan: orphan.pid != holder and _pipes_held_by(orphan.pid) & pipes,
        )


def _name_pipes(fds: list[int]) -> set[str]:
    return {f"pipe:[{os.fstat(fd).st_ino}]" for fd in fds}


def _pipes_held_by(pid: int) -> set[str]:
    held = set()
    try:
        for fd in os.listdir(f"/proc/{pid}/fd"):
            try:
                held.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
            except FileNotFoundError:  # closed meanwhile
                continue
    except OSError:
        pass
    return {name for name in held if name.startswith("pipe:")}
