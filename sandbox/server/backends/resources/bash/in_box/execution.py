"""`bash:exec`: one program, started with no shell."""

from __future__ import annotations

import errno
import os

from sandbox.in_box import STDERR, Channel, InvalidParams, Record, loop, users
from sandbox.in_box.piped import PipedProgram

from .shell import STRAGGLER_SECONDS, TIMED_OUT_STATUS

#: The exit codes that shells and `docker exec` give for a program that can't be started.
_NOT_STARTED = {
    errno.ENOENT: 127,
    errno.ENOTDIR: 127,
    errno.EACCES: 126,
    errno.ENOEXEC: 126,
    errno.ETXTBSY: 126,
    errno.E2BIG: 126,
}


class Exit(Record):
    exit_code: int
    timed_out: bool


async def execute(
    channel: Channel,
    argv: list[str],
    cwd: str | None,
    env: dict[str, str],
    user: str | None,
    timeout: float | None,
) -> Exit:
    """Stream a program's input and output. A timeout or a cancel kills all that it started."""
    account = users.User(user) if user else None
    if account and account.is_current:
        account = None
    if account:
        env = {**_variables_of(account), **env}
    cwd = cwd and os.path.join(os.environ["WORKSPACE"], cwd)
    try:
        program = PipedProgram(channel, argv, env, cwd, account)
    except OSError as error:
        if cwd and error.filename == cwd:
            raise InvalidParams(f"`cwd` can't be entered: {error.strerror}: {cwd}") from None
        if error.errno is None or error.errno not in _NOT_STARTED:
            raise
        await channel.send(os.fsencode(f"{argv[0]}: {os.strerror(error.errno)}\n"), STDERR)
        return Exit(_NOT_STARTED[error.errno], False)
    child, timed_out = program.child, False

    async def enforce_timeout() -> None:
        nonlocal timed_out
        await loop.wait(child.has_ended, timeout=timeout)
        if timed_out := not child.has_ended():
            program.kill()

    try:
        if timeout:
            channel.start(enforce_timeout())
        await program.relay(STRAGGLER_SECONDS)
    finally:
        if not child.has_ended():
            program.kill()
        program.close()
    return Exit(TIMED_OUT_STATUS if timed_out else child.exit_code or 0, timed_out)


def _variables_of(user: users.User) -> dict[str, str]:
    """What differs for another user. It must not run what the session's user has installed."""
    own, home = os.environ["HOME"] + "/", user.home or "/"
    path = [entry for entry in os.environ["PATH"].split(":") if entry != f"{own}.local/bin"]
    variables = {"HOME": home, "USER": user.name, "LOGNAME": user.name, "PATH": ":".join(path)}
    if os.environ.get("NPM_CONFIG_PREFIX") == f"{own}.local":
        variables["NPM_CONFIG_PREFIX"] = os.path.join(home, ".local")
    return variables
