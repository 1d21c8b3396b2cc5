"""The `vm:*` tools that work the keyboard."""

from typing import Annotated, Any

from msgspec import Meta

from sandbox.server.backends import Emit, tool
from sandbox.server.backends.resources.vm.input.keys import (
    Chord,
    is_plain,
    keysyms_of_chord,
    keysyms_of_text,
)
from sandbox.server.backends.resources.vm.tools.results import (
    ActionResult,
    desktop_of,
    finish_action,
)

MAX_TYPED_CHARACTERS = 100_000


class KeyboardTools:
    @tool("vm:type", secret_input=True)
    async def type(
        self,
        text: Annotated[str, Meta(max_length=MAX_TYPED_CHARACTERS)],
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Type text into the window that has the focus, exactly, in any script.

        Caps Lock and held keys make no difference.

        Args:
            text: What to type. A newline presses Enter, and a tab presses Tab.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        await desktop.keyboard.type(keysyms_of_text(text))
        return await finish_action(desktop, screenshot, emit)

    @tool("vm:key", secret_input=True)
    async def key(
        self,
        key: Chord,
        repeat: Annotated[int, Meta(ge=1, le=1000)] = 1,
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Press and release a key, or several together.

        Args:
            key: A character or a name, such as `Enter`, `Escape`, `Tab`, `Backspace`, `Up`,
                `PageDown` or `F5`; or a chord such as `ctrl+shift+t`.
            repeat: How many times.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        chord = keysyms_of_chord(key)
        if repeat > 1 and is_plain(chord) and not desktop.keyboard.held:
            await desktop.keyboard.type(chord * repeat)  # no shortcut, so nothing to wait for
            return await finish_action(desktop, screenshot, emit)
        for _ in range(repeat):
            with desktop.releasing():
                await desktop.keyboard.press(chord)
                await desktop.wait_for_window_manager()
        return await finish_action(desktop, screenshot, emit)

    @tool("vm:key_down", secret_input=True)
    async def key_down(
        self,
        key: Chord,
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Press a key, and hold it until vm:key_up.

        Args:
            key: A key or chord, as for vm:key.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        with desktop.releasing(on_failure_only=True):
            await desktop.keyboard.press(keysyms_of_chord(key))
            await desktop.wait_for_window_manager()
            return await finish_action(desktop, screenshot, emit)

    @tool("vm:key_up", secret_input=True)
    async def key_up(
        self,
        key: Chord,
        screenshot: bool = False,
        *,
        session_info: dict[str, Any],
        emit: Emit,
    ) -> ActionResult:
        """Let go of a key that vm:key_down pressed.

        Args:
            key: A key or chord, as for vm:key.
            screenshot: Also return the screen, once it has settled.
        """
        desktop = desktop_of(session_info)
        desktop.keyboard.release(keysyms_of_chord(key))
        return await finish_action(desktop, screenshot, emit)
