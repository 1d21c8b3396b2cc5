"""What every action has in common: how it ends, and what it returns."""

from typing import Any

from msgspec import Struct

from sandbox.context import Emit
from sandbox.server.backends.resources.vm import pictures
from sandbox.server.backends.resources.vm.desktop import Desktop
from sandbox.server.backends.resources.vm.pictures import Screenshot


class Outcome(Struct, kw_only=True, omit_defaults=True):
    """With a screenshot comes `settled`, which is false if the screen was still changing."""

    screenshot: Screenshot | None = None
    settled: bool | None = None


def desktop_of(session_info: dict[str, Any]) -> Desktop:
    desktop: Desktop = session_info["desktop"]
    return desktop


async def outcome(desktop: Desktop, screenshot: bool, emit: Emit) -> Outcome:
    """Wait until the desktop has taken the input, and picture what came of it if asked to."""
    if not screenshot:
        await desktop.vnc.flush()
        return Outcome()
    frame, settled = await desktop.settle()
    return Outcome(screenshot=await pictures.take(frame, emit.max_frame), settled=settled)
