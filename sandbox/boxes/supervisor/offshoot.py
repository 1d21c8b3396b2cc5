"""Running a command beside the main shell, in its directory and with its exported variables."""

from __future__ import annotations

import os

from . import children, loop, shell, shell_script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

#: Long enough for a `cd` or an `export` that was sent just before.
_WAIT_FOR_SHELL = 0.2

# The command comes in a file, as an argument may only be so long. One line, for line numbers' sake.
_SCRIPT = (
    "IFS= read -r -d '' __towline_state <&3; IFS= read -r -d '' __towline_command <&3; exec 3<&-; "
    'eval -- "$__towline_state" 2>/dev/null; builtin eval -- "$__towline_command"'
)


async def main_shell_state() -> tuple[str, bytes]:
    """Its directory, and the commands that give a new bash its exports. Empty if it is unused."""
    main = shell.shells.get("main")
    if main is None:
        return "", b""
    if main.busy:
        await loop.wait(lambda: not main.busy, timeout=_WAIT_FOR_SHELL)
    if shell.shells.get("main") is not main:  # closed meanwhile
        return "", b""
    if main.busy or main.bash.process.has_ended():
        state = _content(main.state)
    elif main.bash.report is None:
        return "", b""
    else:
        # Bash saves its state after it has reported, so it may be halfway through. Ask instead.
        answer: list[bytes] = []
        # On its own, as a cancelled caller must not cut it short.
        loop.start(_ask(main, children.memory_file(), answer))
        await loop.wait(lambda: answer)
        state = answer[0]
    directory, _, exports = state.partition(b"\0")
    return os.fsdecode(directory), exports and b"unset $(compgen -e)\n" + exports


def start(
    command: bytes, exports: bytes, cwd: str, stdio: Sequence[int | str], extra: Sequence[int] = ()
) -> children.Child:
    """Have a new bash run a command, in `cwd` or else the workspace.

    Args:
        extra: Its descriptors from 4 up.
    """
    # Bash starts there already. This sets PWD, with any symbolic links left in.
    enter = b"\nbuiltin cd -- " + shell_script.quote(os.fsencode(cwd or os.environ["WORKSPACE"]))
    script = file_of(exports + enter + b"\0" + command + b"\0")
    try:
        argv = ["bash", "--norc", "-c", _SCRIPT, "bash"]
        return children.Child(argv, [*stdio, script, *extra], cwd=cwd)
    finally:
        os.close(script)


def file_of(content: bytes) -> int:
    fd = children.memory_file()
    try:
        os.pwrite(fd, content, 0)
    except OSError:
        os.close(fd)
        raise
    return fd


async def _ask(main: shell.Shell, fd: int, answer: list[bytes]) -> None:
    main.busy = True
    try:
        await main.bash.run_quietly(
            b"{ builtin printf '%%s\\0' \"${PWD-}\"; builtin export -p; builtin export -pf; "
            b"builtin umask -p; } >|/proc/%d/fd/%d" % (os.getpid(), fd)
        )
        answer.append(_content(fd) or _content(main.state))
    except OSError:  # the box is out of memory
        answer.append(_content(main.state))
    finally:
        os.close(fd)
        main.busy = False


def _content(fd: int) -> bytes:
    return os.pread(fd, os.fstat(fd).st_size, 0)
