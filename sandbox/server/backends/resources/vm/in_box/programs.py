"""Starting programs on the desktop."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from contextlib import suppress

from .waiting import Failure, pause
from .x11 import Display

_POLL = 0.01
_FOCUS_TIMEOUT = 1
_TAIL_BYTES = 2000
_TITLE_CHARACTERS = 500
_PR_SET_CHILD_SUBREAPER = 36

_exit_codes: dict[int, int] = {}


def adopt_orphans() -> None:
    """Keep even daemons among our descendants, where they can be found and killed."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, _reap)


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            killed = os.WIFSIGNALED(status)
            _exit_codes[pid] = 128 + os.WTERMSIG(status) if killed else os.WEXITSTATUS(status)


class Program:
    """A process in a session of its own, with its output in the file `log`."""

    def __init__(self, argv: list[str], log: str) -> None:
        self.log = log
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        self.pid = os.posix_spawnp(
            argv[0], argv, os.environ, file_actions=streams, setsid=True, setsigdef=[signal.SIGPIPE]
        )

    @property
    def exit_code(self) -> int | None:
        return _exit_codes.get(self.pid)

    def stop(self, timeout: float) -> None:
        """Ask it to end, and give it some time."""
        deadline = time.monotonic() + timeout
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGTERM)
        while self.exit_code is None and time.monotonic() < deadline:
            time.sleep(0.002)

    def startup_error(self) -> str:
        with open(self.log, "rb") as output:
            output.seek(max(0, os.path.getsize(self.log) - _TAIL_BYTES))
            return output.read(_TAIL_BYTES).decode(errors="replace").strip()

    def has_left_nothing(self) -> bool:
        """Whether it has ended well, and so has all that it put in the background."""
        if self.exit_code != 0:
            return False
        try:
            os.killpg(self.pid, 0)
        except OSError:
            return True
        return False


def launch(display: Display, command: str, log: str, timeout: float) -> dict[str, object]:
    """Run a command, and wait until a new window is ready for keys or none is to be expected."""
    known = set(display.numbers(display.root, "_NET_CLIENT_LIST"))
    program = Program(["bash", "-c", command], log)
    deadline = time.monotonic() + timeout
    new: set[int] = set()
    while time.monotonic() < deadline:
        new = set(display.numbers(display.root, "_NET_CLIENT_LIST")) - known
        if new:
            deadline = min(deadline, time.monotonic() + _FOCUS_TIMEOUT)
            focus = display.focused_application()
            if focus in new:
                new = {focus}
                break
        elif code := program.exit_code:
            raise Failure(
                f"The command ended with exit code {code}. {program.startup_error()}".strip()
            )
        elif program.has_left_nothing():
            break
        pause(_POLL)
    return {
        "pid": program.pid,
        "window": _title(display, max(new))[:_TITLE_CHARACTERS] if new else None,
        "display": os.environ["DISPLAY"],
        "log": log,
    }


def _title(display: Display, window: int) -> str:
    modern = display.property(window, "_NET_WM_NAME").decode(errors="replace")
    return modern or display.property(window, "WM_NAME").decode("latin-1")
