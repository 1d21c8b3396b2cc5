"""One session's desktop, wherever it runs."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio

from sandbox.boxes.box import Box
from sandbox.boxes.errors import BoxLost
from sandbox.concurrency.background import Background
from sandbox.server.backends.resources.vm.attendant import ATTENDANT_ARGV, Attendant
from sandbox.server.backends.resources.vm.keyboard import Keyboard
from sandbox.server.backends.resources.vm.pointer import Pointer
from sandbox.server.backends.resources.vm.vnc.clipboard import MAX_MESSAGE_BYTES
from sandbox.server.backends.resources.vm.vnc.connection import Vnc, open_vnc
from sandbox.server.backends.resources.vm.vnc.frame import Frame
from schemas.errors import OverLimit, ToolError, Unavailable

#: The screen has settled once it has been still for this long. A caret blinks more slowly.
STILL_SECONDS = 0.25
SETTLE_TIMEOUT = 3
#: Each may hold a copy of the screen, and a place in the line for the encoders.
MAX_WATCHERS = 8


class Desktop:
    """Leaving its `with` block lets go of every key and button."""

    def __init__(self, vnc: Vnc, attendant: Attendant | None) -> None:
        self.vnc = vnc
        self.attendant = attendant
        self.keyboard = Keyboard(vnc, attendant)
        self.pointer = Pointer(vnc)
        self._watchers = 0

    def __enter__(self) -> "Desktop":
        return self

    def __exit__(self, *_: object) -> None:
        self.pointer.release(self.pointer.held)
        self.keyboard.release(self.keyboard.held)

    @contextmanager
    def letting_go(self, *, on_failure_only: bool = False) -> Iterator[None]:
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
        if self._watchers >= MAX_WATCHERS:
            raise OverLimit(f"A desktop may have {MAX_WATCHERS} vm:watch calls. Cancel one.")
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1

    async def let_window_manager_act(self, presses: int = 1) -> None:
        """Wait until it has dealt with some presses, each of which it sees only after the last.

        Until then, a move would shift the clicks that it holds back. And if it missed the release
        of Alt+Tab's Alt, it would swallow the keys that follow.
        """
        if self.attendant:
            await self.vnc.flush()
            for _ in range(presses):
                await self.attendant.ask("wait_for_window_manager", object)

    async def settle(self) -> tuple[Frame, bool]:
        """Return the screen once it is still, or else once time is up, and which it was."""
        frame = await self.vnc.look()
        deadline = anyio.current_time() + SETTLE_TIMEOUT
        while anyio.current_time() < deadline:
            with anyio.move_on_after(STILL_SECONDS):
                await self.vnc.change_from(frame)
            previous, frame = frame, await self.vnc.look()
            if frame is previous:
                return frame, True
        return frame, False


@asynccontextmanager
async def desktop_in_box(
    box: Box, width: int, height: int, background: Background
) -> AsyncIterator[Desktop]:
    with await box.spawn(ATTENDANT_ARGV) as process:
        async with Attendant(process.stream) as attendant:
            try:
                socket = await attendant.ask(
                    "start", str, width=width, height=height, clipboard_bytes=MAX_MESSAGE_BYTES
                )
            except BoxLost:
                raise
            except ToolError as error:
                raise Unavailable(str(error)) from None
            async with open_vnc(await box.connect(socket), background) as vnc:
                with Desktop(vnc, attendant) as desktop:
                    yield desktop
