"""The `vm` backend: opening and closing desktops, and the tools that send no input events."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Annotated, Any

import anyio
from msgspec import Meta, Struct, structs

from sandbox.concurrency.background import import_off_loop
from sandbox.content.images import room_in
from sandbox.content.text import shorten
from sandbox.server.backends import (
    NOT_FOR_MODELS,
    Backend,
    Box,
    Emit,
    InvalidParams,
    Unavailable,
    tool,
)
from sandbox.server.backends.resources.vm import screenshots
from sandbox.server.backends.resources.vm.desktop import Desktop, desktop_in_box
from sandbox.server.backends.resources.vm.in_box import service
from sandbox.server.backends.resources.vm.leases import Leases
from sandbox.server.backends.resources.vm.screenshots import Format, Region, Scale, Screenshot
from sandbox.server.backends.resources.vm.settings import VmOptions, VmSettings
from sandbox.server.backends.resources.vm.tools.action import (
    ActionResult,
    WithScreenshot,
    action,
    desktop_of,
    finish_action,
)
from sandbox.server.backends.resources.vm.tools.keyboard import KeyboardTools
from sandbox.server.backends.resources.vm.tools.pointer import PointerTools


class Launched(ActionResult, kw_only=True):
    """A started program. `window` is its title, or null if none came. `log` is a file of output."""

    pid: int
    window: str | None
    display: str
    log: str


class ClipboardText(Struct):
    text: str
    truncated: bool


class VmBackend(KeyboardTools, PointerTools, Backend):
    """Gives each session a desktop: a new one in its box, or one leased on another machine."""

    name, description, version = "vm", "A desktop with a screen, a mouse and a keyboard", "1.0"
    Settings = VmSettings
    Options = VmOptions
    settings: VmSettings

    def __init__(self) -> None:
        self.needs_box = not self.settings.desktops
        desktops = [each.with_paths_from(self.config_directory) for each in self.settings.desktops]
        self._leases = Leases(desktops, self.settings.lease_timeout)

    async def initialize(
        self, worker_id: str, config: dict[str, Any], box: Box, options: VmOptions
    ) -> dict[str, Any]:
        self.background.start(import_off_loop, "PIL.Image")  # while the desktop starts
        teardown = AsyncExitStack()
        desktop = await teardown.enter_async_context(self._open(box, options))
        return {"desktop": desktop, "teardown": teardown}

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        await session_info["teardown"].aclose()

    async def checkpoint(
        self, worker_id: str, session_info: dict[str, Any], not_saved: list[str]
    ) -> None:
        not_saved.append("the desktop, with its windows and programs")

    def _open(self, box: Box, options: VmOptions) -> AbstractAsyncContextManager[Desktop]:
        settings = self.settings
        if not settings.desktops:
            size = options.width or settings.width, options.height or settings.height
            return desktop_in_box(box, *size, self.background)
        if options.width or options.height:
            raise InvalidParams("This gateway's desktops already run, and keep their own size.")
        return self._leases.lease(self.background)

    @tool("vm:screenshot", read_only=True)
    async def screenshot(
        self,
        region: Region | None = None,
        scale: Scale = 1,
        format: Annotated[Format, NOT_FOR_MODELS] = "png",
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> Screenshot:
        """Take a picture of the desktop. It starts empty: open programs with vm:launch.

        The image's pixel (i, j) is the screen's (region.x + i / scale, region.y + j / scale).

        Args:
            region: By default the whole screen.
            scale: Above 1 enlarges a region.
            format: An image too large for one message becomes a JPEG, and a smaller one if need be.
        """
        frame = await desktop_of(session_info).vnc.refresh()
        return await screenshots.take(frame, emit, region, scale, format)

    @tool("vm:watch", concurrent=True, read_only=True, endless=True, viewable=True)
    async def watch(
        self,
        scale: Scale = 1,
        format: Format = "jpeg",
        max_fps: Annotated[float, Meta(ge=0.1, le=60)] = 30,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> None:
        """Stream the screen as `image` events until cancelled: now, and whenever it changes.

        Other calls go on meanwhile. A slow reader skips to the newest picture.

        Args:
            scale: Below 1 for smaller images.
            format: As for vm:screenshot.
            max_fps: The most images to send in a second.
        """
        vnc = desktop_of(session_info).vnc
        with desktop_of(session_info).watched():
            frame = await vnc.refresh()
            while True:
                next_due = anyio.current_time() + 1 / max_fps
                image = await screenshots.take(frame, emit, None, scale, format)
                await emit("image", image)
                del image  # or an idle watcher would hold it
                await anyio.sleep_until(next_due)
                if vnc.frame is not frame:  # it changed meanwhile, and may have done so again
                    await vnc.refresh()
                frame = await vnc.wait_for_change(frame)

    @tool("vm:launch", waits=True)
    async def launch(
        self,
        command: Annotated[str, Meta(min_length=1, max_length=16_384, pattern=r"^[^\x00]*$")],
        timeout: Annotated[float, Meta(ge=0, le=120)] = 15,
        screenshot: WithScreenshot = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> Launched:
        """Start a program on the desktop, and wait until its window is ready for keys.

        Args:
            command: As for `bash -c`. `xterm` opens a terminal.
            timeout: Seconds to wait. Then `window` is null, and the program runs on.
        """
        desktop = desktop_of(session_info)
        if not desktop.helper:
            raise Unavailable("To launch programs, the operator must set this desktop's `display`.")
        started = await desktop.helper.call(service.launch, command, timeout)
        result = await finish_action(desktop, screenshot, emit)
        return Launched(**structs.asdict(started), **structs.asdict(result))

    @tool("vm:wait", read_only=True, waits=True)
    @action
    async def wait(
        self,
        desktop: Desktop,
        seconds: Annotated[float, Meta(ge=0, le=3600)] = 1,
        until_change: bool = False,
    ) -> None:
        """Give the desktop's programs some time.

        Args:
            until_change: Return sooner if the screen changes.
        """
        if until_change:
            frame = await desktop.vnc.refresh()
            with anyio.move_on_after(seconds):
                await desktop.vnc.wait_for_change(frame)
        else:
            await anyio.sleep(seconds)

    @tool("vm:clipboard", secret_input=True)
    async def clipboard(
        self, text: str | None = None, *, session_info: dict[str, Any], emit: Emit
    ) -> ClipboardText:
        """Read the desktop's clipboard, or put `text` on it."""
        vnc = desktop_of(session_info).vnc
        if text is not None:
            await vnc.flush()  # or an earlier copy, still on its way, would replace this text
            vnc.clipboard.offer(text)
        content = await vnc.read_clipboard()
        fits = room_in(emit.max_frame) // 6  # even if JSON escapes every character
        return ClipboardText(shorten(content, fits), len(content) > fits)
