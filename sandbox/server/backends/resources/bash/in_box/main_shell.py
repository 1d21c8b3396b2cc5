"""Running a command beside the main shell, in its directory and with its exported variables."""

from __future__ import annotations

import os

from sandbox.in_box import children, loop, memory_files

from . import shell, shell_script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

#: Long enough for a `cd` or an `export` that was sent just before.
WAIT_FOR_SHELL = 0.2

# The command comes in a file, as an argument may only be so long. One line, for line numbers' sake.
_SCRIPT = (
    "IFS= read -r -d '' __towline_state <&{fd}; IFS= read -r -d '' __towline_command <&{fd}; "
    'exec {fd}<&-; eval -- "$__towline_state" 2>/dev/null; builtin eval -- "$__towline_command"'
)


async def main_shell_state() -> tuple[str, bytes]:
    """Return the main shell's directory, and commands that repeat its exports. Empty if unused."""
    main = shell.shells.get("main")
    if (main is None or main.is_new) and shell.has_bashrc():
        main = shell.shells["main"] = main or shell.Shell()
        await _start_up(main)
    if main is None:
        return "", b""
    if not main.lock.is_free():
        await loop.wait(main.lock.is_free, timeout=WAIT_FOR_SHELL)
    if shell.shells.get("main") is not main:  # closed meanwhile
        return "", b""
    if not main.lock.is_free() or main.bash.process.has_ended():
        state = memory_files.content(main.state)
    elif main.bash.report is None:
        return "", b""
    else:
        state = await _ask_for_state(main)
    directory, _, exports = state.partition(b"\0")
    return os.fsdecode(directory), exports and b"unset $(compgen -e)\n" + exports


def start(command: bytes, exports: bytes, cwd: str, stdio: Sequence[int | str]) -> children.Child:
    """Have a new bash run a command, in `cwd` or else the workspace."""
    # Bash starts there already. This sets PWD, with any symbolic links left in.
    enter = b"\nbuiltin cd -- " + shell_script.quote(os.fsencode(cwd or os.environ["WORKSPACE"]))
    script = memory_files.holding(exports + enter + b"\0" + command + b"\0")
    try:
        argv = ["bash", "--norc", "-c", _SCRIPT.format(fd=len(stdio)), "bash"]
        return children.Child(argv, [*stdio, script], cwd=cwd)
    finally:
        os.close(script)


def start_program(argv: Sequence[str], exports: bytes, stdio: Sequence[int]) -> children.Child:
    """Start a program in the workspace. If it is missing, bash says so and exits with 127."""
    if not exports and "BASH_ENV" not in os.environ:  # then bash would only add a millisecond
        try:
            return children.Child(argv, stdio)
        except OSError:
            pass
    command = _quoted("exec", *argv)
    if fallback := children.fallbacks.get(argv[0]):
        is_installed = _quoted("type", "-P", argv[0])
        instead = _quoted("exec", *fallback, *argv[1:])
        command = b"%s >/dev/null || %s; %s" % (is_installed, instead, command)
    return start(command, exports, "", stdio)


async def _start_up(main: shell.Shell) -> None:
    """Have the shell read ~/.bashrc, or wait while its first command does."""
    await loop.wait(lambda: main.lock.is_free() or not main.is_new)
    if main.is_new and main.lock.is_free():
        await main.lock.run(main.start_up())


def _quoted(*words: str) -> bytes:
    return b" ".join(shell_script.quote(os.fsencode(word)) for word in words)


async def _ask_for_state(main: shell.Shell) -> bytes:
    """Ask the idle shell for its state. Its state file won't do: it may be only half written."""
    try:
        answer = await main.lock.run(main.bash.output_of(shell_script.listing_exports()))
    except (OSError, MemoryError):  # the box is out of memory
        answer = b""
    return answer or memory_files.content(main.state)
