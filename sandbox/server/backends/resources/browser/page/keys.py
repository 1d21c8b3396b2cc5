"""The names of keys, and holding some down."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from sandbox.server.backends import InvalidParams
from sandbox.server.backends.resources.browser import playwright_api as pw

_MODIFIERS = ("Control", "Shift", "Alt", "Meta", "ControlOrMeta")
_NAMED = ("Enter", "Tab", "Escape", "Space", "Backspace", "Delete", "Insert", "Home", "End")
_ALIASES = {
    "ctrl": "Control",
    "cmd": "Meta",
    "super": "Meta",
    "esc": "Escape",
    "return": "Enter",
    **{way.lower(): f"Arrow{way}" for way in ("Up", "Down", "Left", "Right")},
    **{f"f{number}": f"F{number}" for number in range(1, 13)},
    **{name.lower(): name for name in (*_MODIFIERS, *_NAMED, "PageUp", "PageDown")},
}
_RELEASE_TIMEOUT = 1


def keys_of(chord: str) -> list[str]:
    """Playwright's names for the keys of a chord such as `ctrl+a` or `Control++`."""
    names = re.findall(r"(?s)(.[^+]*)\+?", chord)
    return [_ALIASES.get(name.lower().replace("_", ""), name) for name in names]


def modifiers_of(chord: str) -> list[str]:
    keys = keys_of(chord)
    if not set(keys).issubset(_MODIFIERS):
        raise InvalidParams("`hold` takes Control, Shift, Alt or Meta, or several joined by `+`.")
    return keys


@asynccontextmanager
async def holding(keyboard: pw.Keyboard, keys: list[str]) -> AsyncIterator[None]:
    """Hold keys down during the block, and release them however it ends."""
    try:
        for key in keys:
            await keyboard.down(key)
        yield
    finally:
        for key in reversed(keys):
            with anyio.move_on_after(_RELEASE_TIMEOUT, shield=True), suppress(pw.Error):
                await keyboard.up(key)
