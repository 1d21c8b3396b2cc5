"""`@action`, which gives the tools that act on a desktop their `screenshot` and their result."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from msgspec import Meta, Struct

from sandbox.server.backends import Emit
from sandbox.server.backends.resources.vm import screenshots
from sandbox.server.backends.resources.vm.desktop import Desktop
from sandbox.server.backends.resources.vm.screenshots import Screenshot

WithScreenshot = Annotated[bool, Meta(description="Also return the screen, once it has settled.")]


class ActionResult(Struct, kw_only=True, omit_defaults=True):
    """An action's result. `settled` comes with a screenshot: false if it was still changing."""

    screenshot: Screenshot | None = None
    settled: bool | None = None


def desktop_of(session_info: dict[str, Any]) -> Desktop:
    desktop: Desktop = session_info["desktop"]
    return desktop


def action(method: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[ActionResult]]:
    """Turn `method(self, desktop, ...)` into a tool that takes `screenshot` as its last parameter.

    If the call fails or is cancelled, the keys and buttons that it pressed are released.
    """

    async def run(
        self: object,
        *,
        screenshot: WithScreenshot = False,
        session_info: dict[str, Any],
        emit: Emit,
        **params: object,
    ) -> ActionResult:
        desktop = desktop_of(session_info)
        with desktop.releasing(on_failure_only=True):
            await method(self, desktop, **params)
            return await finish_action(desktop, screenshot, emit)

    # The tool's schema comes from its signature: the method's parameters, then those of `run`.
    self, *shared, _params = inspect.signature(run).parameters.values()
    _self, _desktop, *own = inspect.signature(method).parameters.values()
    signature = inspect.Signature([self, *own, *shared], return_annotation=ActionResult)
    vars(run)["__signature__"] = signature
    return functools.wraps(method)(run)


async def finish_action(desktop: Desktop, screenshot: bool, emit: Emit) -> ActionResult:
    """Wait until the desktop has taken the input, and take a screenshot if asked to."""
    if not screenshot:
        await desktop.vnc.flush()
        return ActionResult()
    frame, settled = await desktop.settle()
    return ActionResult(screenshot=await screenshots.take(frame, emit), settled=settled)
