"""From text and the names of keys to X keysyms."""

import difflib
import re
from typing import Annotated

from msgspec import Meta

from sandbox.server.backends import InvalidParams

Chord = Annotated[str, Meta(min_length=1, max_length=100)]

TAB, RETURN, SHIFT, SHIFT_RIGHT, CAPS_LOCK = 0xFF09, 0xFF0D, 0xFFE1, 0xFFE2, 0xFFE5
_ALT_GR = 0xFE03
_MODIFIERS = range(0xFFE1, 0xFFEF)
_UNICODE = 0x0100_0000
_FUNCTION_KEYS = range(0xFE00, 0x1_0000)

# Names as people, browsers (KeyboardEvent.key), xdotool and PyAutoGUI spell them, in lower case
# and without underscores.
_ALIASES = {
    "backspace": 0xFF08,
    "tab": TAB,
    "enter return": RETURN,
    "pause": 0xFF13,
    "scrolllock": 0xFF14,
    "escape esc": 0xFF1B,
    "home": 0xFF50,
    "left arrowleft": 0xFF51,
    "up arrowup": 0xFF52,
    "right arrowright": 0xFF53,
    "down arrowdown": 0xFF54,
    "pageup pgup prior": 0xFF55,
    "pagedown pgdn next": 0xFF56,
    "end": 0xFF57,
    "printscreen print": 0xFF61,
    "insert ins": 0xFF63,
    "menu contextmenu": 0xFF67,
    "numlock": 0xFF7F,
    "kpenter": 0xFF8D,
    "shift shiftl shiftleft": SHIFT,
    "shiftr shiftright": SHIFT_RIGHT,
    "ctrl control controll ctrlleft": 0xFFE3,
    "controlr ctrlright": 0xFFE4,
    "capslock": CAPS_LOCK,
    "alt option altl altleft": 0xFFE9,
    "altr altright": 0xFFEA,
    "altgr altgraph": _ALT_GR,
    "super meta win cmd command superl": 0xFFEB,
    "superr": 0xFFEC,
    "delete del": 0xFFFF,
}
_PUNCTUATION = {
    "space": " ",
    "plus": "+",
    "minus": "-",
    "equal": "=",
    "comma": ",",
    "period": ".",
    "slash": "/",
    "backslash": "\\",
    "semicolon": ";",
    "apostrophe": "'",
    "grave": "`",
    "bracketleft": "[",
    "bracketright": "]",
    "underscore": "_",
    "asterisk": "*",
}
_NAMED = {
    **{name: keysym for names, keysym in _ALIASES.items() for name in names.split()},
    **{name: ord(character) for name, character in _PUNCTUATION.items()},
    **{f"f{number}": 0xFFBD + number for number in range(1, 25)},
}
_SHIFTED = str.maketrans("`1234567890-=[]\\;',./", '~!@#$%^&*()_+{}|:"<>?')
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def keysyms_of_text(text: str) -> list[int]:
    if found := _CONTROL_CHARACTER.search(text):
        raise InvalidParams(
            f"The text has the control character U+{ord(found[0]):04X} at position "
            f"{found.start()}, so nothing was typed. Press such keys with vm:key."
        )
    return [_keysym(character) for character in text.replace("\r\n", "\n")]


def keysyms_of_chord(chord: str) -> list[int]:
    """Parse a chord such as `ctrl+shift+t`. In a chord, `T` names the same key as `t`."""
    # A plus sign separates, unless it stands where a name should.
    names = re.findall(r"(\+|[^+]+)(?:\+(?!\Z)|\Z)", chord)
    if "+".join(names) != chord or not names:
        raise InvalidParams(f"{chord!r} is no key or chord. Write it like Enter or ctrl+shift+t.")
    if len(names) > 1:
        names = [_one_for_one(name, name.lower()) for name in names]
    return [_keysym_of_name(name.strip() or name) for name in names]


def shifted(keysym: int) -> int:
    """What the same key gives with Shift, on a US keyboard.

    VNC carries symbols, not keys: told of Shift and `t`, a server lifts Shift to get a `t`.
    """
    if not is_character(keysym):
        return keysym
    character = chr(keysym & ~_UNICODE)
    return _keysym(_one_for_one(character, character.upper()).translate(_SHIFTED))


def is_character(keysym: int) -> bool:
    return keysym not in _FUNCTION_KEYS


def is_modifier(keysym: int) -> bool:
    return keysym == _ALT_GR or (keysym in _MODIFIERS and keysym != CAPS_LOCK)


def is_plain(chord: list[int]) -> bool:
    """Whether a chord is a single key that is neither a modifier nor Caps Lock."""
    return len(chord) == 1 and not is_modifier(chord[0]) and chord[0] != CAPS_LOCK


def is_on_every_keyboard(keysym: int) -> bool:
    return keysym < 0x7F or not is_character(keysym)


def _keysym_of_name(name: str) -> int:
    if len(name) == 1:
        return keysyms_of_text(name)[0]
    plain = name.lower().replace("_", "").replace(" ", "")
    if plain in _NAMED:
        return _NAMED[plain]
    close = difflib.get_close_matches(plain, _NAMED, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "To enter text, use vm:type."
    raise InvalidParams(f"No key is named {name!r}. {hint}")


def _keysym(character: str) -> int:
    if character in "\t\n\r":
        return TAB if character == "\t" else RETURN
    return ord(character) if character <= "\xff" else _UNICODE | ord(character)


def _one_for_one(original: str, recased: str) -> str:
    """Keep a letter such as ß, whose other case is two."""
    return recased if len(recased) == len(original) else original
