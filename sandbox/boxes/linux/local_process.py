"""Child processes of the gateway, such as a box or QEMU, with a socket as stdin and stdout."""

import os
import shutil
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import anyio

from sandbox.in_box import SYSTEM_PATH
from sandbox.net.tail import Tail
from schemas.errors import Unavailable

#: Room for the supervisor's whole bundle, so that it never waits for us to send the rest.
_SEND_BUFFER_BYTES = 512 * 1024


def find_program(program: str, package: str, path: str | None = None) -> str:
    """Return a program's full path, or raise Unavailable with the package to install."""
    if found := shutil.which(program, path=path):
        return found
    raise Unavailable(f"{program} is not installed. Install the system package {package}.")


@dataclass
class LocalProcess:
    """A running child. `stream` is its stdin and stdout."""

    pid: int
    stream: socket.socket
    _stderr: int

    async def startup_error(self) -> str:
        tail = Tail()
        with suppress(BlockingIOError):
            tail.add(os.read(self._stderr, 65536))
        return await tail.text()


def open_stdio(
    ours: ExitStack | AsyncExitStack, theirs: ExitStack
) -> tuple[socket.socket, int, tuple[int, int]]:
    """Return our ends of a child's stream and stderr, and its ends. Each stack closes its side."""
    near, far = socket.socketpair()
    ours.enter_context(near)
    theirs.enter_context(far)
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    stderr, stderr_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    ours.callback(os.close, stderr)
    theirs.callback(os.close, stderr_end)
    return near, stderr, (far.fileno(), stderr_end)


@asynccontextmanager
async def run_locally(
    argv: Sequence[str], *, exit_timeout: float, pass_fds: Sequence[int] = ()
) -> AsyncIterator[LocalProcess]:
    """Run a command with none of our environment. At the end, close its stream and wait for it.

    It is killed if it has not left after `exit_timeout` seconds.
    """
    with ExitStack() as ours:
        try:
            with ExitStack() as theirs:
                near, stderr, (far, stderr_end) = open_stdio(ours, theirs)
                # Popen uses vfork, whose cost doesn't grow with our memory as the event loop's fork
                # does. It stays on this thread because bubblewrap dies with its parent *thread*.
                process = subprocess.Popen(  # noqa: ASYNC220
                    argv,
                    stdin=far,
                    stdout=far,
                    stderr=stderr_end,
                    pass_fds=pass_fds,
                    cwd="/",
                    env={"PATH": SYSTEM_PATH},
                    start_new_session=True,
                )
        except OSError as error:
            raise Unavailable(f"The box could not start: {error}") from None
        try:
            with near:
                yield LocalProcess(process.pid, near, stderr)
        finally:
            with anyio.CancelScope(shield=True):
                await _reap(process, exit_timeout)


async def _reap(process: "subprocess.Popen[bytes]", exit_timeout: float) -> None:
    give_up = anyio.current_time() + exit_timeout
    pause = 0.002
    # WNOWAIT leaves it a zombie, so that its id can't pass to another process group.
    peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while not os.waitid(os.P_PID, process.pid, peek):  # noqa: ASYNC222 (it doesn't wait)
        if anyio.current_time() > give_up:
            _kill_group(process.pid)
        await anyio.sleep(pause)
        pause = min(pause * 2, 0.1)
    _kill_group(process.pid)
    process.poll()


def _kill_group(leader: int) -> None:
    # The whole group: until it has set itself up, bubblewrap's child would outlive its parent.
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
