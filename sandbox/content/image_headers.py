"""The size of a PNG or JPEG, read from its header in bounded time and with nothing decoded.

This lets the usual picture, which needs no change, pass without a worker process.
"""

import struct
import zlib
from typing import NamedTuple

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_JPEG_START = b"\xff\xd8"
#: The markers that start a baseline, an extended and a progressive frame.
_JPEG_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
_JPEG_TABLES_AND_NOTES = frozenset({0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)})
_MAX_JPEG_SEGMENTS = 64


class Header(NamedTuple):
    mime: str
    width: int
    height: int


def read_header(data: bytes) -> Header | None:
    """Return None for any other format, and for a header that is damaged or unusual."""
    try:
        header = _png(data) or _jpeg(data)
    except struct.error:  # the file ends too soon
        return None
    return header if header and header.width and header.height else None


def _png(data: bytes) -> Header | None:
    if not data.startswith(_PNG_START):
        return None
    width, height, checksum = struct.unpack_from(">II5xI", data, len(_PNG_START))
    intact = checksum == zlib.crc32(data[12:29]) and b"IDAT" in data
    return Header("image/png", width, height) if intact else None


def _jpeg(data: bytes) -> Header | None:
    if not data.startswith(_JPEG_START):
        return None
    position = len(_JPEG_START)
    for _ in range(_MAX_JPEG_SEGMENTS):
        marker, length = struct.unpack_from(">HH", data, position)
        if marker in _JPEG_FRAMES:
            bits, height, width = struct.unpack_from(">BHH", data, position + 4)
            return Header("image/jpeg", width, height) if bits == 8 else None
        if marker not in _JPEG_TABLES_AND_NOTES:
            break
        position += 2 + length
    return None
