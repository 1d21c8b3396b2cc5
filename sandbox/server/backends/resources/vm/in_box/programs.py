"""Starting programs on the desktop."""

from __future__ import annotations

import os
import time

from sandbox.in_box import ON_GATEWAY, Child, Record, ToolError, loop

from .x11 import Display

if ON_GATEWAY:
    from typing import Annotated

    from msgspec import Meta

    Name = Annotated[str, Meta(max_length=1000)]

_POLL = 0.01
_FOCUS_TIMEOUT = 1
_TAIL_BYTES = 2000
_TITLE_CHARACTERS = 500


class Started(Record):
    """What `launch` returns."""

    pid: int
    window: Name | None
    display: Name
    log: Name


class Program(Child):
    """A child whose output goes to the file `log`. It gets `more_fds` as descriptors 3 and up."""

    def __init__(self, argv: list[str], log: str, *more_fds: int) -> None:
        self._log = log
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            super().__init__(argv, [os.devnull, output, output, *more_fds])
        finally:
            os.close(output)

    def last_output(self) -> str:
        with open(self._log, "rb") as output:
            output.seek(max(0, os.path.getsize(self._log) - _TAIL_BYTES))
            return output.read(_TAIL_BYTES).decode(errors="replace").strip()

    def has_finished(self) -> bool:
        """Whether it has exited with 0, and left nothing running in the background."""
        if self.exit_code != 0:
            return False
        try:
            os.killpg(self.pid, 0)
        except OSError:
            return True
        return False


async def launch(display: Display, command: str, log: str, timeout: float) -> Started:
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
            raise ToolError(
                f"The command ended with exit code {code}. {program.last_output()}".strip()
            )
        elif program.has_finished():
            break
        await loop.wait(timeout=_POLL)
    title = _title(display, max(new))[:_TITLE_CHARACTERS] if new else None
    return Started(program.pid, title, os.environ["DISPLAY"], log)


def _title(display: Display, window: int) -> str:
    modern = display.property(window, "_NET_WM_NAME").decode(errors="replace")
    return modern or display.property(window, "WM_NAME").decode("latin-1")
