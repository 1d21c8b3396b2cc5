"""The order in which a person reads the lines of a PDF's page.

PDFium gives text in the order that it was drawn. Word processors draw in reading order, but other
programs draw the footer first, or two columns row by row. So a page is read from top to bottom and
a column at a time, and the drawing order decides only what the geometry leaves open.
"""

import ctypes
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, pairwise
from operator import attrgetter
from statistics import median
from typing import Any, NamedTuple

LINE_END_HYPHEN = "\ufffe"  # as PDFium reports it, with no line break after it

_LINE = re.compile(rf"[^\s{LINE_END_HYPHEN}][^\r\n{LINE_END_HYPHEN}]*{LINE_END_HYPHEN}?")
_WORD, _CHARACTER = re.compile(r"\S+"), re.compile(r"\S")
_FIRST_CJK = "\u2e80"
_BROKEN = re.compile(r"(?<=[^\W\d])-$")
_MAX_PIECES = 5_000  # a page with more is a map or a chart, and is left as it was drawn
_MAX_DEPTH = 12

_Box = tuple[float, float, float, float]  # left, top, right and bottom, with y going down
_Span = tuple[float, float]


class Line(NamedTuple):
    text: str
    size: float  # of its type, or 0 if that wasn't asked for


class _Piece(NamedTuple):
    """Text on one line with no wide gap in it: a column's line, or a table's cell."""

    left: float
    top: float
    right: float
    bottom: float
    text: str
    size: float
    drawn: int  # its place in the drawing order

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def shares_row(self, other: "_Piece") -> bool:
        overlap = min(self.bottom, other.bottom) - max(self.top, other.top)
        return overlap > 0.5 * min(self.height, other.height)


def lines_of(page: Any, *, with_sizes: bool) -> list[Line]:
    """A page's lines in reading order."""
    with closing(page.get_textpage()) as drawn:
        turn = _turn(drawn)
        if turn == page.get_rotation():
            pieces = list(_Characters(drawn, turn).pieces(with_sizes))
    if turn != page.get_rotation():
        page.set_rotation(turn)  # PDFium finds lines and their order as the page is shown
        with closing(page.get_textpage()) as drawn:
            pieces = list(_Characters(drawn, turn).pieces(with_sizes))

    # Text up the margin would overlap every line.
    sideways = {p for p in pieces if len(p.text) > 3 and p.height > 2 * (p.right - p.left)}
    level = [piece for piece in pieces if piece not in sideways]
    if 0 < len(level) <= _MAX_PIECES:
        level = _in_order(level, median(piece.height for piece in level), 0)

    lines: list[Line] = []
    for before, piece in pairwise([None, *level, *sorted(sideways, key=attrgetter("drawn"))]):
        assert piece
        if before and before.shares_row(piece) and piece not in sideways:
            lines[-1] = Line(f"{lines[-1].text} {piece.text}", min(lines[-1].size, piece.size))
        else:
            if before and piece.text[0].isalpha():
                lines[-1] = Line(_BROKEN.sub(LINE_END_HYPHEN, lines[-1].text), lines[-1].size)
            lines.append(Line(piece.text, piece.size))
    return lines


def _turn(text_page: Any) -> int:
    """The clockwise rotation of the page, in degrees, that makes most of its text upright."""
    from pypdfium2 import raw  # type: ignore[import-untyped]

    count = text_page.count_chars()
    sample = range(0, count, count // 16 + 1)
    drawn = (index for index in sample if not raw.FPDFText_IsGenerated(text_page, index))
    turns = Counter(_turn_of(text_page, index) for index in drawn)
    return max(turns, key=turns.__getitem__, default=0)


def _turn_of(text_page: Any, index: int) -> int:
    from pypdfium2 import raw

    raw.FPDFText_GetMatrix(text_page, index, matrix := raw.FS_MATRIX())
    return round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4 * 90


class _Characters:
    """A page's characters and their places, as they are when it is turned by `turn` degrees."""

    def __init__(self, text_page: Any, turn: int) -> None:
        from pypdfium2 import raw

        self._raw, self._page, self._turn = raw, text_page.raw, turn
        self._rectangle, self._matrix = raw.FS_RECTF(), raw.FS_MATRIX()
        count = text_page.count_chars()
        self._text = text_page.get_text_range()
        if len(self._text) != count:  # it leaves out some, so positions would not agree
            codes = [raw.FPDFText_GetUnicode(self._page, index) for index in range(count)]
            self._text = "".join(map(_character, codes))

    def pieces(self, with_sizes: bool) -> Iterator[_Piece]:
        for line in _LINE.finditer(self._text):
            start, end = line.start(), line.start() + len(line[0].rstrip())
            for first, last, box in self._split(start, end):
                # PDFium gives a character beyond U+FFFF as two surrogates.
                units = self._text[first:last].encode("utf-16", "surrogatepass")
                if text := units.decode("utf-16", "ignore").replace("\0", "").strip():
                    size = min(self._size(first), self._size(last - 1)) if with_sizes else 0
                    yield _Piece(*box, text, size, first)

    def _split(self, start: int, end: int) -> Iterator[tuple[int, int, _Box]]:
        """Cut a line at its wide gaps, and where it isn't one line at all."""
        first, final = self._box(start), self._box(end - 1)
        if self._raw.FPDFText_CountRects(self._page, start, end - start) > 1:
            # PDFium may take short cells that are drawn one below another for vertical writing.
            is_stack = _is_below(final, first) and _turn_of(self._page, start) == self._turn
            is_stack = is_stack and max(self._text[start:end]) < _FIRST_CJK
            tokens = (_CHARACTER if is_stack else _WORD).finditer(self._text, start, end)
            for before, token in pairwise(tokens):
                last, following = self._box(before.end() - 1), self._box(token.start())
                is_far = following[0] - last[2] > 0.8 * (last[3] - last[1])
                if is_far or (is_stack and _is_below(following, last)):
                    yield start, before.end(), _union(first, last)
                    start, first = token.start(), following
        yield start, end, _union(first, final)

    def _box(self, index: int) -> _Box:
        box = self._rectangle
        self._raw.FPDFText_GetLooseCharBox(self._page, index, ctypes.byref(box))
        match self._turn:
            case 0:
                return box.left, -box.top, box.right, -box.bottom
            case 90:
                return box.bottom, box.left, box.top, box.right
            case 180:
                return -box.right, box.bottom, -box.left, box.top
        return -box.top, -box.right, -box.bottom, -box.left

    def _size(self, index: int) -> float:
        self._raw.FPDFText_GetMatrix(self._page, index, self._matrix)
        scale = math.hypot(self._matrix.c, self._matrix.d)
        return float(round(self._raw.FPDFText_GetFontSize(self._page, index) * scale, 1))


def _character(code: int) -> str:
    if code == 2:
        return LINE_END_HYPHEN
    return chr(code) if code in (9, 10, 13) or 32 <= code < 0x110000 else "\0"


def _is_below(a: _Box, b: _Box) -> bool:
    return (a[1] + a[3]) / 2 > b[3] + 0.25 * (b[3] - b[1])


def _union(a: _Box, b: _Box) -> _Box:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


def _in_order(pieces: list[_Piece], height: float, depth: int) -> list[_Piece]:
    """Put pieces, given as they were drawn, in reading order. `height` is that of a usual line."""
    if depth == _MAX_DEPTH:
        return pieces
    top_down = _was_drawn_top_down(pieces, height)
    ordered, has_columns = [], False
    for block, gutters in _blocks(_bands(pieces), height):
        block.sort(key=attrgetter("drawn"))
        by_columns = False
        for gutter in gutters:
            left = [piece for piece in block if piece.left < gutter]
            right = [piece for piece in block if piece.left >= gutter]
            apart = not top_down and _were_drawn_apart(left, right)
            flowing = _flows(left, height) and _flows(right, height)
            if flowing or (apart and not _is_table(left, right)):
                sides = (right, left) if _is_right_to_left(block) else (left, right)
                block = [piece for side in sides for piece in _in_order(side, height, depth + 1)]
                has_columns = True
                break
            by_columns |= apart
        else:
            # Otherwise a table stays as it was drawn, which keeps the lines of a cell together.
            if by_columns or block[0].top > block[-1].bottom:
                across = attrgetter("drawn" if _is_right_to_left(block) else "left")
                block = [piece for band in _bands(block) for piece in sorted(band, key=across)]
        ordered += block
    return pieces if top_down and not has_columns else ordered


def _was_drawn_top_down(pieces: list[_Piece], height: float) -> bool:
    """Whether the drawing never goes back up further than it does within a formula."""
    lines = [piece for piece in pieces if _is_long(piece, height)]
    starts_above = pieces[0].top < pieces[-1].bottom
    return starts_above and _climb(pieces) <= 4 * height and _climb(lines) <= 0.8 * height


def _climb(pieces: list[_Piece]) -> float:
    """How far any piece is above one that was drawn before it."""
    lowest = accumulate((piece.top for piece in pieces), max)
    return max((top - piece.top for top, piece in zip(lowest, pieces, strict=True)), default=0)


def _is_long(piece: _Piece, height: float) -> bool:
    return piece.right - piece.left > 8 * height


def _were_drawn_apart(left: list[_Piece], right: list[_Piece]) -> bool:
    """Whether one side was drawn whole, and then the other from higher up."""
    first, second = (left, right) if left[0].drawn < right[0].drawn else (right, left)
    is_beside = min(piece.top for piece in second) < max(piece.top for piece in first)
    return first[-1].drawn < second[0].drawn and is_beside


def _bands(pieces: list[_Piece]) -> list[list[_Piece]]:
    """The pieces from top to bottom, in groups that are side by side."""
    bands: list[list[_Piece]] = []
    bottom = -math.inf
    for piece in sorted(pieces, key=attrgetter("top")):
        if piece.top + 0.4 * piece.height >= bottom or not bands:
            bands.append([])
        bands[-1].append(piece)
        bottom = max(bottom, piece.bottom)
    return bands


def _blocks(bands: list[list[_Piece]], height: float) -> Iterator[tuple[list[_Piece], list[float]]]:
    """Runs of bands that white space goes down through, with the middle of each such gutter."""
    block: list[_Piece] = []
    spans: list[_Span] = []
    for number, band in enumerate(bands):
        joined = _merged([*spans, *((piece.left, piece.right) for piece in band)], height)
        if block:
            gap = band[0].top - max(piece.bottom for piece in bands[number - 1])
            # A running head or foot stands apart, as does a heading that follows the columns.
            at_edge = number in (1, len(bands) - 1)
            follows = (
                len(band) == 1 and len(spans) > 1 and band[0].drawn > max(p.drawn for p in block)
            )
            if len(joined) == 1 or (gap > 1.2 * height and (at_edge or follows)):
                yield block, _gutters(spans)
                block, joined = [], _merged([(piece.left, piece.right) for piece in band], height)
        block, spans = block + band, joined
    yield block, _gutters(spans)


def _merged(spans: list[_Span], height: float) -> list[_Span]:
    merged: list[_Span] = []
    for left, right in sorted(spans):
        if merged and left - merged[-1][1] <= 0.6 * height:
            merged[-1] = merged[-1][0], max(right, merged[-1][1])
        else:
            merged.append((left, right))
    return merged


def _gutters(spans: list[_Span]) -> list[float]:
    return [(before[1] + after[0]) / 2 for before, after in pairwise(spans[:_MAX_DEPTH])]


def _is_table(left: list[_Piece], right: list[_Piece]) -> bool:
    """Whether the two sides pair up row by row, and one of them is short entries."""
    fewer, more = sorted((left, right), key=len)
    rows = {round(piece.bottom / 2) for piece in more}
    paired = sum(
        not rows.isdisjoint(round(p.bottom / 2) + off for off in (-1, 0, 1)) for p in fewer
    )
    short = min(median(len(piece.text) for piece in side) for side in (left, right)) < 20
    return short and paired >= 0.8 * len(fewer)


def _flows(side: list[_Piece], height: float) -> bool:
    """Whether it is running text: mostly long lines, of which many go on with a sentence."""
    full = [piece for piece in side if _is_long(piece, height)]
    going_on = sum(piece.text[0].isalpha() and not piece.text[0].isupper() for piece in full)
    return len(full) >= max(3, 0.7 * len(side)) and going_on >= 0.5 * len(full)


def _is_right_to_left(pieces: list[_Piece]) -> bool:
    directions = [unicodedata.bidirectional(piece.text[len(piece.text) // 2]) for piece in pieces]
    return directions.count("R") + directions.count("AL") > directions.count("L")
