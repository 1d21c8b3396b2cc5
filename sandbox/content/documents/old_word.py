"""Removing hidden text and tracked deletions from a DOC file. Only workers import this.

The names and offsets are those of Microsoft's specification, [MS-DOC].
"""

import io
import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

import olefile  # type: ignore[import-untyped]

from sandbox.content.documents.hidden_text import style_hides

#: Character properties by their codes, each with its operand's first two bytes.
_Properties = dict[int, int]

_DELETED, _HIDDEN, _CHARACTER_STYLE = 0x0800, 0x083C, 0x4A30
_AS_THE_STYLE, _UNLIKE_THE_STYLE = 0x80, 0x81
_OPERAND_BYTES = 1, 1, 2, 4, 2, 2, None, 3  # by a code's top three bits
#: Where the header says in the table stream each of these is, and how long.
_STYLES, _CHARACTER_PAGES, _PARAGRAPH_PAGES, _PIECES = 0xA2, 0xFA, 0x102, 0x1A2
_PAGE_BYTES = 512
_WORD_97 = 0xC1
_ENCRYPTED, _USES_TABLE_1 = 0x100, 0x200
_OPTIONAL_HYPHEN = 0x1F  # which reads as nothing, and keeps all offsets as they are
_STRUCTURE = {0x07, 0x0C, 0x0D, 0x13, 0x14, 0x15}  # the marks of cells, paragraphs and fields


def doc_without_hidden(data: bytes) -> bytes:
    with olefile.OleFileIO(file := io.BytesIO(data), write_mode=True) as ole:
        main = bytearray(ole.openstream("WordDocument").read())
        version, flags = struct.unpack_from("<2xH6xH", main)
        if version < _WORD_97 or flags & _ENCRYPTED:
            return data
        table = ole.openstream("1Table" if flags & _USES_TABLE_1 else "0Table").read()
        if not (hidden := list(_hidden(main, table))):
            return data
        pieces = sorted(_pieces(_structure(main, table, _PIECES)))
        for start, end in hidden:
            index = max(0, bisect_right(pieces, start, key=lambda piece: piece[0]) - 1)
            while index < len(pieces) and pieces[index][0] < end:
                first, last, width = pieces[index]
                for at in range(max(start, first), min(end, last, len(main)), width):
                    if int.from_bytes(main[at : at + width], "little") not in _STRUCTURE:
                        main[at : at + width] = _OPTIONAL_HYPHEN.to_bytes(width, "little")
                index += 1
        ole.write_stream("WordDocument", bytes(main))
        return file.getvalue()


def _hidden(main: bytearray, table: bytes) -> Iterator[tuple[int, int]]:
    """Where in the main stream each stretch of hidden or deleted text starts and ends."""
    hiding = _hiding_styles(_structure(main, table, _STYLES))
    paragraphs = sorted(
        # After its length, in one byte or two, comes the paragraph's style.
        (end, _number("<H", entry, 1 if entry[0] else 2) if entry else 0)
        for _, end, entry in _runs(main, _structure(main, table, _PARAGRAPH_PAGES), 13)
    )
    for start, end, entry in _runs(main, _structure(main, table, _CHARACTER_PAGES), 1):
        own = _properties(entry[1 : 1 + entry[0]]) if entry else {}
        setting = own.get(_HIDDEN, _AS_THE_STYLE)
        index = bisect_right(paragraphs, start, key=lambda paragraph: paragraph[0])
        while start < end and index < len(paragraphs):  # a run may span paragraphs
            paragraph_end, style = paragraphs[index]
            by_style = style in hiding or own.get(_CHARACTER_STYLE) in hiding
            hides = {_AS_THE_STYLE: by_style, _UNLIKE_THE_STYLE: not by_style}.get(setting, setting)
            if hides or own.get(_DELETED) in (1, _UNLIKE_THE_STYLE):
                yield start, min(end, paragraph_end)
            start, index = paragraph_end, index + 1


def _hiding_styles(sheet: bytes) -> set[int]:
    header_bytes, count, base_bytes = struct.unpack_from("<3H", sheet)
    styles: dict[int, tuple[bool | None, int]] = {}
    at = 2 + header_bytes
    for number in range(count):
        style = sheet[at + 2 : at + 2 + _number("<H", sheet, at)]
        at += 2 + len(style) + len(style) % 2
        if not style:
            continue
        based_on, kind = divmod(_number("<H", style, 2), 16)
        start = base_bytes + 4 + 2 * _number("<H", style, base_bytes)  # past its name
        if kind == 1:  # a paragraph's style, whose characters' properties come second
            start += 2 + (size := _number("<H", style, start)) + size % 2
        if kind in (1, 2):
            own = _properties(style[start + 2 : start + 2 + _number("<H", style, start)])
            setting = own.get(_HIDDEN, _AS_THE_STYLE)
            styles[number] = None if setting == _AS_THE_STYLE else bool(setting), based_on
    return {number for number in styles if style_hides(styles, number)}


def _runs(main: bytearray, pages: bytes, entry_bytes: int) -> Iterator[tuple[int, int, bytes]]:
    """The start and end of each run that those pages format, and the page from its formats on."""
    count, reached = (len(pages) - 4) // 8, 0
    for number in struct.unpack_from(f"<{count}I", pages, 4 * (count + 1)):
        page = bytes(main[number * _PAGE_BYTES : (number + 1) * _PAGE_BYTES])
        runs = _number("B", page, _PAGE_BYTES - 1)
        bounds = struct.unpack_from(f"<{runs + 1}I", page)
        if any(end < start for start, end in pairwise((reached, *bounds))):
            raise ValueError("Runs overlap, so a hidden one may cover what is shown.")
        reached = bounds[-1]
        for run in range(runs):
            offset = 2 * _number("B", page, 4 * len(bounds) + run * entry_bytes)
            yield bounds[run], bounds[run + 1], page[offset:] if offset else b""


def _properties(data: bytes) -> _Properties:
    properties, at = {}, 0
    while at + 2 < len(data):
        code = _number("<H", data, at)
        size = _OPERAND_BYTES[code >> 13] or 1 + data[at + 2]
        properties[code] = int.from_bytes(data[at + 2 : at + 2 + min(size, 2)], "little")
        at += 2 + size
    return properties


def _pieces(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Where each piece of the text starts and ends, and how many bytes a character has there."""
    at = 0
    while _number("B", data, at) == 1:  # formats come before the table
        at += 3 + _number("<H", data, at + 1)
    count = (_number("<I", data, at + 1) - 4) // 12
    positions = struct.unpack_from(f"<{count + 1}I", data, at + 5)
    for index in range(count):
        is_narrow, start = divmod(_number("<I", data, at + 11 + 4 * count + 8 * index), 2**30)
        start, width = (start // 2, 1) if is_narrow else (start, 2)
        yield start, start + width * (positions[index + 1] - positions[index]), width


def _structure(main: bytearray, table: bytes, pointer: int) -> bytes:
    start, size = struct.unpack_from("<2I", main, pointer)
    return table[start : start + size]


def _number(format: str, data: bytes, offset: int) -> int:
    return int(struct.unpack_from(format, data, offset)[0])
