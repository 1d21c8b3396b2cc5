"""Font fallback for matplotlib, whose own font lacks CJK and most emoji."""

from __future__ import annotations

import logging
import os
import re
import sys
import unicodedata
from typing import Any

from ..output import remark

#: Right-to-left and Indic scripts, which matplotlib lays out properly only from version 3.11.
_NEEDS_SHAPING = "[\u0590-\u0dff]"


def add_fallback_fonts(text_module: Any) -> None:
    """Make every text fall back on installed fonts that have its characters.

    `rcParams["font.family"]` could list them, but styles, seaborn and users all overwrite it.
    """
    logging.getLogger("matplotlib.font_manager").addFilter(_OncePerMessage())
    manager = sys.modules["matplotlib.font_manager"].FontManager
    if not hasattr(manager, "_find_fonts_by_props"):  # there is no fallback before version 3.6
        return
    fallback = _Fallback()
    find_fonts, set_text = manager._find_fonts_by_props, text_module.Text.set_text

    def find_with_fallback(*arguments: Any, **options: Any) -> list[str]:
        return list(dict.fromkeys([*find_fonts(*arguments, **options), *fallback.paths]))

    def cover_and_set_text(self: Any, s: object) -> Any:
        if isinstance(s, str) and not s.isascii():
            fallback.cover(s)
        return set_text(self, s)

    cover_and_set_text.__doc__ = set_text.__doc__
    manager._find_fonts_by_props = find_with_fallback
    text_module.Text.set_text = cover_and_set_text


class _OncePerMessage(logging.Filter):
    """Drops repeats, as matplotlib complains of a missing font whenever it measures a text."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


class _Fallback:
    """The font files that the texts so far have needed."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self._matplotlib = sys.modules["matplotlib"]
        self._seen: set[str] = set()
        self._shaping_is_news = self._matplotlib.__version_info__[:2] < (3, 11)

    def cover(self, text: str) -> None:
        if self._shaping_is_news and re.search(_NEEDS_SHAPING, text):
            self._shaping_is_news = False
            remark(
                "This matplotlib draws Arabic, Hebrew and Indic text unjoined and left to right. "
                "Run `%pip install -U 'matplotlib>=3.11'`, then the reset tool."
            )
        missing = {c for c in set(text) - self._seen if unicodedata.category(c)[0] != "C"}
        self._seen |= missing
        default = os.path.join(self._matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
        for path in (default, *self.paths):
            missing -= self._found_in(path, missing) if missing else set()
        if not missing:
            return
        for path in sorted(self._matplotlib.font_manager.findSystemFonts(), key=_plainest_first):
            if found := self._found_in(path, missing):
                self.paths.append(path)
                missing -= found
                if not missing:
                    return
        remark(
            f"No font that matplotlib can draw has {''.join(sorted(missing)[:20])}. Put one in "
            "~/.fonts, such as Noto Sans for that script or Symbola for emoji, then use the "
            "reset tool."
        )

    def _found_in(self, path: str, characters: set[str]) -> set[str]:
        try:
            font = self._matplotlib.ft2font.FT2Font(path)
        except (OSError, RuntimeError):
            return set()
        # Colour emoji are bitmaps, which it can't draw.
        return {c for c in characters if font.scalable and font.get_char_index(ord(c))}


def _plainest_first(path: str) -> tuple[bool, bool, str]:
    name = os.path.basename(path).lower()
    styled = re.search("bold|italic|oblique|mono|light|thin|black|condensed|color", name)
    return bool(styled), "sans" not in name, name
