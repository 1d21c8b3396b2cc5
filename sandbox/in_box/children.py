"""Starting, reaping and ending the box's processes."""

from __future__ import annotations

import os
import sys
import time

from schemas.errors import NotPermitted

from . import loop, users
from .proctable import process_table, send_signal, with_descendants

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Mapping, Sequence
else:
    import _signal as signal  # the same module, without its import of `enum`

_PR_SET_CHILD_SUBREAPER, _ENOENT, _EINVAL = 36, 2, 22
_USER_REFUSED = b"user"
# Python ignores some signals, and our parent may have. A child starts as from a login shell.
_IGNORED_SIGNALS = [n for n in range(1, 32) if signal.getsignal(n) == signal.SIG_IGN]

#: Where programs are looked for, if nothing says otherwise.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

#: The command that stands in for a program that the box lacks, by the program's name.
fallbacks: dict[str, list[str]] = {}

_unreaped: dict[int, Child] = {}


class Child:
    """A running program, started in the workspace as the leader of a new session.

    Args:
        stdio: Its descriptors from 0 up, each one of ours or a path to open. Opening a terminal
            makes it the controlling one.
        user: Whom to run as, if not the session's user.
    """

    def __init__(
        self,
        argv: Sequence[str],
        stdio: Sequence[int | str] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: users.User | None = None,
    ) -> None:
        #: Once it has ended, its status as a shell reports it: 128 + N for signal N.
        self.exit_code: int | None = None
        enter_workspace()
        # As much as can be is done before the fork, after which each page touched is copied.
        variables = {**os.environ, "PWD": os.path.realpath(cwd or "."), **(env or {})}
        # Another user may find what the session's user can't, so that search is left to the fork.
        found = None if user else _find(argv, variables["PATH"])
        spawned = found and not users.acting and _spawn(found, stdio, variables, cwd)
        self.pid = spawned or _fork(found, argv, stdio, variables, cwd, user)
        _unreaped[self.pid] = self

    def has_ended(self) -> bool:
        return self.exit_code is not None


def _spawn(
    found: tuple[str, list[str]],
    stdio: Sequence[int | str],
    env: Mapping[str, str],
    cwd: str | None,
) -> int | None:
    """Start a program on three pipes or none, without copying this process. None if we can't."""
    pipes = [fd for fd in stdio if isinstance(fd, int) and fd > 2]
    if stdio and not len(stdio) == len(pipes) == 3:
        return None
    moves = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(pipes)]
    os.chdir(cwd or ".")
    try:
        pid = os.posix_spawn(
            *found, env, file_actions=moves, setsid=True, setsigdef=_IGNORED_SIGNALS
        )
    except NotImplementedError:  # Pythons built for old systems, as conda's are, lack `setsid`
        return None
    finally:
        if cwd:
            enter_workspace()
    prefer_for_oom_kill(pid)
    return pid


def _fork(
    found: tuple[str, list[str]] | None,
    argv: Sequence[str],
    stdio: Sequence[int | str],
    env: Mapping[str, str],
    cwd: str | None,
    user: users.User | None,
) -> int:
    """Start a program from a fork, which can take a terminal or change its user first."""
    failure, failure_end = os.pipe()
    try:
        try:
            pid = os.fork()
            if pid == 0:
                _become(found, argv, stdio, env, cwd, user, failure_end)
        finally:
            os.close(failure_end)
        errno, _, path = os.read(failure, 8192).partition(b" ")  # empty once it has started
    finally:
        os.close(failure)
    if user and errno == _USER_REFUSED:
        raise users.refusal(user)
    if errno:
        raise OSError(int(errno), os.strerror(int(errno)), os.fsdecode(path))
    return pid


def _become(
    found: tuple[str, list[str]] | None,
    argv: Sequence[str],
    stdio: Sequence[int | str],
    env: Mapping[str, str],
    cwd: str | None,
    user: users.User | None,
    failure: int,
) -> None:
    """Turn a fork into the program, or write to `failure` why not. Never returns."""
    try:
        os.setsid()
        detach_from_supervisor(user)
        for number in _IGNORED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        sources = [os.open(fd, os.O_RDWR) if isinstance(fd, str) else fd for fd in stdio]
        # All move out of the way first, lest one be overwritten before it is used.
        spare = max(len(stdio), failure, *sources) + 1
        failure, *sources = (
            os.dup2(fd, spare + n, False) for n, fd in enumerate([failure, *sources])
        )
        for target, source in enumerate(sources):
            os.dup2(source, target)
        os.chdir(cwd or ".")
        os.execve(*(found or _find(argv, env["PATH"])), env)
    except NotPermitted:
        os.write(failure, _USER_REFUSED)
    except Exception as error:
        errno, path = getattr(error, "errno", None), getattr(error, "filename", None)
        os.write(failure, b"%d %s" % (errno or _EINVAL, os.fsencode(path or argv[0])[:4096]))
    finally:
        os._exit(127)


def _find(argv: Sequence[str], search_path: str) -> tuple[str, list[str]]:
    """Return a program's path and arguments. `os.execvpe` would search, but imports `warnings`."""
    program = argv[0]
    if "/" in program:
        return program, list(argv)
    for directory in search_path.split(":"):
        if os.access(path := f"{directory}/{program}", os.X_OK) and os.path.isfile(path):
            return path, list(argv)
    if fallback := fallbacks.get(program):
        return fallback[0], [*fallback, *argv[1:]]
    raise FileNotFoundError(_ENOENT, "", program)


def own_python() -> list[str]:
    """The command of the Python that runs us. The `python3` on the PATH may be far older."""
    return fallbacks.get("python3") or [sys.executable or "python3"]


def detach_from_supervisor(user: users.User | None = None) -> None:
    """In a fork: be killed first when memory runs out, and be `user` or the session's for good."""
    users.regain_root()
    prefer_for_oom_kill(os.getpid())
    if user := user or users.acting:
        user.assume()


def prefer_for_oom_kill(pid: int) -> None:
    """When memory runs out, have the kernel kill this process and its offspring rather than us."""
    try:
        with open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as adjustment:
            adjustment.write(b"1000")
    except OSError:
        pass  # it has ended already


def enter_workspace() -> None:
    """Make the workspace the current directory, anew if a command has deleted it."""
    if workspace := os.environ.get("WORKSPACE"):  # a stand-alone program may have none
        os.makedirs(workspace, exist_ok=True)
        os.chdir(workspace)


def adopt_orphans() -> None:
    """Become the parent of whatever is orphaned, and reap children as they end."""
    if os.getpid() == 1:
        # Process 1 receives only signals that it handles, so `pkill python` can't end the box.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    else:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)  # leave through `finally`
    wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    async def reap_forever() -> None:
        while True:
            await loop.wait(read=[wakeup])
            loop.read_now(wakeup, 4096)
            _reap()

    loop.start(reap_forever())


def _reap() -> None:
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if not pid:
            return
        if child := _unreaped.pop(pid, None):
            killed = os.WIFSIGNALED(status)
            child.exit_code = 128 + os.WTERMSIG(status) if killed else os.WEXITSTATUS(status)


def kill_all() -> None:
    """Kill every descendant, again and again, since some may be forking as we go."""
    me = os.getpid()
    give_up = time.monotonic() + 5
    while time.monotonic() < give_up:
        descendants = with_descendants([me], process_table())[1:]
        _reap()
        if not descendants:
            return
        send_signal(descendants, signal.SIGKILL)
        time.sleep(0.002)
