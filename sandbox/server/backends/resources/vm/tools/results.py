"""The result that all `vm:*` actions share."""

from typing import Any

from msgspec import Struct

from sandbox.server.backends import Emit
from sandbox.server.backends.resources.vm import screenshots
from sandbox.server.backends.resources.vm.desktop import Desktop
from sandbox.server.backends.resources.vm.screenshots import Screenshot


class ActionResult(Struct, kw_only=True, omit_defaults=True):
    """An action's result. `settled` comes with a screenshot: false if it was still changing."""

    screenshot: Screenshot | None = None
    settled: bool | None = None


def desktop_of(session_info: dict[str, Any]) -> Desktop:
    desktop: Desktop = session_info["desktop"]
    return desktop


async def finish_action(desktop: Desktop, screenshot: bool, emit: Emit) -> ActionResult:
    """Wait until the desktop has taken the input, and take a screenshot if asked to."""
    if not screenshot:
        await desktop.vnc.flush()
        return ActionResult()
    frame, settled = await desktop.settle()
    return ActionResult(screenshot=await screenshots.take(frame, emit.max_frame), settled=settled)
