"""The `vm:*` tools that work the keyboard, as a mixin of the backend."""

from typing import Annotated

import anyio
from msgspec import Meta

from sandbox.server.backends import tool
from sandbox.server.backends.resources.vm.desktop import Desktop
from sandbox.server.backends.resources.vm.input.keys import (
    Chord,
    is_plain,
    keysyms_of_chord,
    keysyms_of_text,
)
from sandbox.server.backends.resources.vm.tools.action import action

MAX_TYPED_CHARACTERS = 100_000


class KeyboardTools:
    @tool("vm:type", secret_input=True)
    @action
    async def type(
        self, desktop: Desktop, text: Annotated[str, Meta(max_length=MAX_TYPED_CHARACTERS)]
    ) -> None:
        """Type text into the window that has the focus, exactly, in any script.

        Args:
            text: A newline presses Enter, and a tab presses Tab.
        """
        await desktop.keyboard.type(keysyms_of_text(text))

    @tool("vm:key", secret_input=True)
    @action
    async def key(
        self,
        desktop: Desktop,
        key: Chord,
        repeat: Annotated[int, Meta(ge=1, le=1000)] = 1,
        seconds: Annotated[float, Meta(ge=0, le=300)] = 0,
    ) -> None:
        """Press and release a key, or several together.

        Args:
            key: Such as `a`, `Enter`, `Up`, `PageDown`, `F5` or `ctrl+shift+t`.
            seconds: How long to hold it.
        """
        chord = keysyms_of_chord(key)
        if repeat > 1 and not seconds and is_plain(chord) and not desktop.keyboard.held:
            await desktop.keyboard.type(chord * repeat)  # no shortcut, so nothing to wait for
            return
        for _ in range(repeat):
            with desktop.releasing():
                await desktop.keyboard.press(chord)
                await desktop.wait_for_window_manager()
                if seconds:
                    await desktop.vnc.flush()
                    await anyio.sleep(seconds)

    @tool("vm:key_down", secret_input=True)
    @action
    async def key_down(self, desktop: Desktop, key: Chord) -> None:
        """Press a key, and hold it until vm:key_up."""
        await desktop.keyboard.press(keysyms_of_chord(key))
        await desktop.wait_for_window_manager()

    @tool("vm:key_up", secret_input=True)
    @action
    async def key_up(self, desktop: Desktop, key: Chord) -> None:
        """Let go of a key."""
        desktop.keyboard.release(keysyms_of_chord(key))
