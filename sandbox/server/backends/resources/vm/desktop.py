"""One session's desktop, wherever it runs."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio

from sandbox.server.backends import Background, Box, BoxLost, OverLimit, ToolError, Unavailable
from sandbox.server.backends.resources.vm.helper import HELPER_ARGV, Helper, open_helper
from sandbox.server.backends.resources.vm.in_box import service
from sandbox.server.backends.resources.vm.input.keyboard import Keyboard
from sandbox.server.backends.resources.vm.input.pointer import Pointer
from sandbox.server.backends.resources.vm.vnc.clipboard import MAX_MESSAGE_BYTES
from sandbox.server.backends.resources.vm.vnc.connection import Vnc, open_vnc
from sandbox.server.backends.resources.vm.vnc.frame import Frame

#: The screen has settled once it has been still for this long. A caret blinks more slowly.
STILL_SECONDS = 0.25
SETTLE_TIMEOUT = 3
#: Each may hold a copy of the screen, and a place in the encoders' queue.
MAX_WATCHERS = 8


class Desktop:
    """A screen, a keyboard and a mouse. Leaving its `with` block releases every key and button."""

    def __init__(self, vnc: Vnc, helper: Helper | None) -> None:
        self.vnc = vnc
        self.helper = helper
        self.keyboard = Keyboard(vnc, helper)
        self.pointer = Pointer(vnc)
        self._watchers = 0

    def __enter__(self) -> "Desktop":
        return self

    def __exit__(self, *_: object) -> None:
        self.pointer.release(self.pointer.held)
        self.keyboard.release(self.keyboard.held)

    @contextmanager
    def releasing(self, *, on_failure_only: bool = False) -> Iterator[None]:
        """Release what is pressed within the block. What earlier calls hold stays down."""
        buttons, keys = set(self.pointer.held), set(self.keyboard.held)
        keep = False
        try:
            yield
            keep = on_failure_only
        finally:
            if not keep:
                self.pointer.release(self.pointer.held - buttons)
                self.keyboard.release(self.keyboard.held.keys() - keys)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Count a `vm:watch` call against the limit, for the length of the block."""
        if self._watchers >= MAX_WATCHERS:
            raise OverLimit(f"A desktop may have {MAX_WATCHERS} vm:watch calls. Cancel one.")
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1

    async def wait_for_window_manager(self, presses: int = 1) -> None:
        """Wait until the window manager has handled some presses. It gets them one at a time.

        Until then, a move would shift the clicks that it holds back. And if it missed the release
        of Alt+Tab's Alt, it would swallow the keys that follow.
        """
        if self.helper:
            await self.vnc.flush()
            for _ in range(presses):
                await self.helper.call(service.wait_for_window_manager)

    async def settle(self) -> tuple[Frame, bool]:
        """Wait for the screen to be still. Return it, and False if time ran out first."""
        frame = await self.vnc.refresh()
        deadline = anyio.current_time() + SETTLE_TIMEOUT
        while anyio.current_time() < deadline:
            with anyio.move_on_after(STILL_SECONDS):
                await self.vnc.wait_for_change(frame)
            previous, frame = frame, await self.vnc.refresh()
            if frame is previous:
                return frame, True
        return frame, False


@asynccontextmanager
async def desktop_in_box(
    box: Box, width: int, height: int, background: Background
) -> AsyncIterator[Desktop]:
    """Start a desktop in a box, for the length of the block."""
    with await box.spawn(HELPER_ARGV) as process:
        async with open_helper(process.stream, background) as helper:
            try:
                socket = await helper.call(service.start, width, height, MAX_MESSAGE_BYTES)
            except BoxLost:
                raise
            except ToolError as error:
                raise Unavailable(str(error)) from None
            async with open_vnc(await box.connect(socket), background) as vnc:
                with Desktop(vnc, helper) as desktop:
                    yield desktop
