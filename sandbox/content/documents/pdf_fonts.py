"""A stand-in for the host's fonts, which a worker can't open.

PDFium drops text that draws nothing, and its built-in fonts draw nothing for Chinese, Japanese
or Korean. A font that draws every character as the same square keeps such text.
"""

import ctypes
import struct
from functools import cache
from typing import Any

_HANDLE = 1


@cache  # PDFium holds a pointer to the result
def install_fallback_font() -> Any:
    from pypdfium2 import raw  # type: ignore[import-untyped]

    font = _square_font()
    east_asian = (
        raw.FXFONT_SHIFTJIS_CHARSET,
        raw.FXFONT_HANGEUL_CHARSET,
        raw.FXFONT_GB2312_CHARSET,
        raw.FXFONT_CHINESEBIG5_CHARSET,
    )

    def map_font(_self: Any, _weight: int, _italic: int, charset: int, *_: Any) -> int | None:
        return _HANDLE if charset in east_asian else None

    def get_font_data(_self: Any, _handle: int, table: int, buffer: Any, size: int) -> int:
        if table:  # it asks for one only to tell a collection of fonts from a single one
            return 0
        if size >= len(font):
            ctypes.memmove(buffer, font, len(font))
        return len(font)

    info = raw.FPDF_SYSFONTINFO(version=1)
    info.MapFont = type(info.MapFont)(map_font)
    info.GetFontData = type(info.GetFontData)(get_font_data)
    raw.FPDF_SetSystemFontInfo(info)
    return info


def _square_font() -> bytes:
    """A TrueType file with an empty glyph 0, and a square to which all of Unicode maps."""
    em, bottom, top = 1000, -100, 900
    bounds = struct.pack(">4h", 0, bottom, em, top)
    # One contour that ends at point 3, no instructions, four points on it, their x and y steps.
    outline = struct.pack(">HH4B8h", 3, 0, *[1] * 4, 0, 0, em, 0, bottom, em, 0, -em)
    square = struct.pack(">h", 1) + bounds + outline
    tables = {
        # Format 13 maps a range of characters to one glyph.
        b"cmap": struct.pack(">4HI2H6I", 0, 1, 3, 10, 12, 13, 0, 28, 0, 1, 0, 0x10FFFF, 1),
        b"glyf": square,
        b"head": struct.pack(">H10xI2xH16x", 1, 0x5F0F3CF5, em) + bounds + bytes(10),
        b"hhea": struct.pack(">H2x2h26xH", 1, top, bottom, 2),
        b"hmtx": struct.pack(">HhHh", em, 0, em, 0),
        b"loca": struct.pack(">3H", 0, 0, len(square) // 2),
        b"maxp": struct.pack(">H2x3H22x", 1, 2, 4, 1),
    }
    directory, body = struct.pack(">H2xH6x", 1, len(tables)), b""
    start = len(directory) + 16 * len(tables)
    for tag, table in tables.items():
        directory += struct.pack(">4s4xII", tag, start + len(body), len(table))
        body += table + bytes(-len(table) % 4)
    return directory + body
