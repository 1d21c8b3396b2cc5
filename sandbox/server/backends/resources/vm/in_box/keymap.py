"""Lending the keyboard's spare keys to characters that its layout lacks.

An X keyboard has fewer than twenty spare keys, so a long text must use them over and over. But an
application looks a key up when it gets round to the event, in the map as it is by then. So a key
is lent anew only once every application that was typed at has caught up.
"""

from __future__ import annotations

from contextlib import suppress

from sandbox.in_box import ON_GATEWAY, Record, ToolError

from .input_sync import FIRST_LENDABLE, wait_until_read
from .x11 import Display

if ON_GATEWAY:
    from typing import Annotated

    from msgspec import Meta

#: How many keys are sent at once, and so how many more a cancelled call may yet type.
BATCH = 256
_TIMEOUT = 20
_RESTORE_TIMEOUT = 0.5
_CAPS_LOCK_MASK = 2
_LAYOUT_SHIFT = 13


class Provided(Record):
    """How many of the keysyms now have keys, and whether Caps Lock is on."""

    count: Annotated[int, Meta(ge=1, le=BATCH)]
    caps_lock: bool


class Keymap:
    """Maps spare keycodes to the keysyms that are about to be typed."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._lent: dict[int, int] = {}  # keysyms by keycode
        self._readers: set[int] = set()  # windows that may have lent keys still to read

    async def provide(self, keysyms: list[int], held: list[int]) -> Provided:
        """Give keys to as many of `keysyms` as fit, from the first on. Keys of `held` stay."""
        display = self._display
        modifiers = display.modifiers()
        keys = display.keyboard_map()
        # The layout may have been changed under us.
        self._lent = {code: sym for code, sym in self._lent.items() if keys[code][0] == sym}
        column = 2 if modifiers >> _LAYOUT_SHIFT & 3 else 0
        native = {
            keysym
            for code, row in keys.items()
            if code not in self._lent
            for keysym in row[column : column + 2]
        }
        free = [code for code, row in keys.items() if code >= FIRST_LENDABLE and not any(row)]

        wanted = set(held) & set(self._lent.values())
        count = 0
        for keysym in keysyms:
            if keysym not in native and keysym not in wanted:
                if len(wanted) == len(free) + len(self._lent):
                    break
                wanted.add(keysym)
            count += 1
        if not count:
            raise ToolError("The keyboard has no spare key. Paste the text with vm:clipboard.")
        if wanted:
            await self._lend(wanted, free)
        return Provided(count, bool(modifiers & _CAPS_LOCK_MASK))

    async def restore(self) -> None:
        """Make the lent keys spare again, for whoever comes next."""
        with suppress(ToolError):
            for window in list(self._readers):
                await wait_until_read(self._display, window, _RESTORE_TIMEOUT)
        for code in self._lent:
            self._display.map_key(code, 0)
        self._display.modifiers()

    async def _lend(self, wanted: set[int], free: list[int]) -> None:
        display = self._display
        missing = wanted - set(self._lent.values())
        focus = display.focused_application()
        focused = {focus} if focus else set()
        if len(missing) > len(free):
            while self._readers:
                window = self._readers.pop()
                try:
                    await wait_until_read(display, window, _TIMEOUT)
                except BaseException:  # cancellation too
                    self._readers |= focused  # a hung window out of focus fails only this call
                    raise
            free += [code for code, keysym in self._lent.items() if keysym not in wanted]
        for code, keysym in zip(free, missing):
            display.map_key(code, keysym)
            self._lent[code] = keysym
        self._readers |= focused
        display.modifiers()  # the keys come by another connection, and must find the map changed
