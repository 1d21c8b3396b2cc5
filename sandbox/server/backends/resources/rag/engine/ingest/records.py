"""Readers of CSV and JSON Lines files, which yield one record at a time, with its line.

`lines` is always a file's lines with their line ends, and can be iterated more than once.
"""

import csv
import re
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse, islice, pairwise, zip_longest
from typing import Any, NamedTuple

import msgspec

from sandbox.content.documents.document import SHOWN_AS
from sandbox.content.documents.plain import decode_json
from schemas.errors import OverLimit, ToolError

from ...settings import MAX_FILE_BYTES, MAX_RECORD_VALUES

Record = dict[str, Any]

csv.field_size_limit(MAX_FILE_BYTES)
_DECLARED = re.compile(r"sep=(.)$", re.IGNORECASE)  # Excel's way to say it
_FENCE = re.compile(r"\s*```+\w*\s*")  # as is left around what was pasted from a chat
_SAMPLE_ROWS = 200
_SAMPLE_CHARS = 2**20
_MAX_NOTE_ROWS = 30
_FIGURE = re.compile(r"[-+($€£]*\d[\d.,:/ %€)-]*")  # a number, an amount or a date
_YEAR = re.compile(r"(19|20)\d\d")


def read_json_lines(lines: Iterable[str]) -> Iterator[tuple[int, Record]]:
    for number, line in enumerate(lines, 1):
        if line.isspace() or _FENCE.fullmatch(line):
            continue
        _check_values(number, _count(line, ",[{") if len(line) > MAX_RECORD_VALUES else 0)
        try:
            value = decode_json(line, object)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ToolError(f"line {number} is not one JSON value: {error}") from None
        yield number, value if isinstance(value, dict) else {"text": value}


class Row(NamedTuple):
    """A row that isn't blank, without the empty cells at its end."""

    line: int
    cells: list[str]
    after_blank: bool
    shown: list[str]  # the same cells, with a sheet's numbers in their formats


class _ShownRecord(dict[str, Any]):
    """A record as its sheet shows it, such as with `15%`, where `exact` has `0.15`."""

    exact: Record


@dataclass
class Table:
    """A CSV file or a sheet. Iterating it reads the rows under its header."""

    lines: Iterable[str]
    delimiter: str
    quote: str | None = '"'
    skipped_lines: int = 0
    #: Whether a cell beyond the header is beyond doubt, and not a separator that lacks quotes.
    is_sheet: bool = False
    notes: str = ""  # any title or other text above the header
    header_line: int = 0
    names: tuple[str, ...] = ()
    warnings: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        names, before = self.names, list[str]()
        for line, cells, after_blank, shown in self.rows():
            if line <= self.header_line:
                continue
            if len(cells) > len(names):
                if not self.is_sheet:
                    raise ToolError(
                        f"line {line} has {len(cells)} cells, but the header on line "
                        f"{self.header_line} has {len(names)}; name every column, and quote "
                        f"cells that contain {self.delimiter!r}"
                    )
                names = _names([*names, *[""] * (len(cells) - len(names))])
            if after_blank and not self.warnings and all(cells) and _labels_figures(cells, before):
                self.warnings.append(
                    f"row {line} may begin another table, but its cells and those below are named "
                    f"by the header in row {self.header_line}. Give each table a sheet or a file."
                )
            before = cells
            record = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            if shown != cells:
                as_shown = _ShownRecord(zip(record, filter(None, shown), strict=True))
                as_shown.exact, record = record, as_shown
            yield line, record

    def as_text(self) -> str:
        return _as_text(self.rows())

    def rows(self) -> Iterator[Row]:
        line, delimiters = self.skipped_lines + 1, 0

        def counted() -> Iterator[str]:
            nonlocal delimiters
            for text in islice(self.lines, self.skipped_lines, None):
                delimiters += text.count(self.delimiter)
                _check_values(line, delimiters)
                yield text

        reader = csv.reader(
            counted(),
            delimiter=self.delimiter,
            quotechar=self.quote,
            skipinitialspace=True,
            strict=True,
        )
        after_blank = False
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if self.is_sheet:
                    shown = [cell.rpartition(SHOWN_AS)[2] for cell in cells]
                    cells = [cell.partition(SHOWN_AS)[0] for cell in cells]
                else:
                    shown = cells = [] if len(cells) == 1 and _FENCE.fullmatch(cells[0]) else cells
                if cells:
                    yield Row(line, cells, after_blank, shown)
                after_blank = not cells
                line, delimiters = self.skipped_lines + reader.line_num + 1, 0
        except csv.Error as error:
            raise ToolError(
                f"the quotes in the row on line {line} don't pair up ({error})"
            ) from None


def read_csv(lines: Iterable[str]) -> Table:
    """Find the file's separator, quoting and header."""
    sample = _sample(lines)
    if declared := _DECLARED.match(next(iter(lines), "")):
        table = Table(lines, declared[1], skipped_lines=1)
    else:
        table = Table(lines, max(",\t;|", key=lambda delimiter: _regularity(sample, delimiter)))
    if table.delimiter == "\t":
        try:
            deque(table.rows(), maxlen=0)
        except ToolError:
            # Spreadsheets quote between tabs too, but to databases and data sets a quote is text.
            table.quote = None
    return _with_header(table)


def read_sheet(lines: Iterable[str]) -> Table:
    """Find the header of a spreadsheet's sheet, which the reader of documents gave as CSV."""
    table = _with_header(Table(lines, ",", is_sheet=True))
    # Several figures may name weeks or months. One alone is data, as in `Rent, 1200`.
    header = next((row.cells for row in table.rows() if row.line == table.header_line), [])
    begins_with_data = sum(map(_is_figure, header)) == 1
    # A cover sheet is a few lines in one column, under a title.
    is_short = next(islice(table.rows(), _MAX_NOTE_ROWS, None), None) is None
    is_cover = is_short and len(header) == 1 and len(header[0].split()) > 2
    if begins_with_data or is_cover:
        table.header_line = sys.maxsize  # so it has no records, and is indexed as text
    return table


def _with_header(table: Table) -> Table:
    if rows := list(islice(table.rows(), _SAMPLE_ROWS)):
        first = last = _header_index(rows)
        header = rows[first].shown
        # Groups may be so few that they look like a title.
        has_groups = first and rows[first - 1].shown[0] in ("", header[0])
        if merged := _two_row_header(rows[first : first + 3]):
            header, last = merged, first + 1
        elif has_groups and (merged := _two_row_header(rows[first - 1 : first + 2])):
            header, first = merged, first - 1
        table.header_line, table.names = rows[last].line, _names(header)
        table.notes = _as_text(rows[:first])
    return table


def _header_index(rows: list[Row]) -> int:
    """Which row is the header. Above it may be a title, or pairs such as `Account;1001`."""
    widest = 0
    for index, (row, below) in enumerate(pairwise(rows[:_MAX_NOTE_ROWS])):
        if index and len(row.cells) > widest and not any(map(_is_figure, row.cells)):
            only_pairs = widest <= 2 and all(row.cells) and _labels_figures(row.cells, below.cells)
            if len(below.cells) > widest and (row.after_blank or only_pairs):
                return index
        widest = max(widest, len(row.cells))
    # A title fills a cell or two. A header reaches about as far as the rows below it.
    [(usual, _)] = Counter(len(row.cells) for row in rows).most_common(1)
    return next(index for index, row in enumerate(rows) if 2 * len(row.cells) > usual)


def _two_row_header(rows: list[Row]) -> list[str] | None:
    """Names such as `Sales Q1`, if the first two of three rows are groups and their columns."""
    if len(rows) < 3 or rows[1].after_blank:
        return None
    upper, lower, data = rows[0].shown, rows[1].cells, rows[2].cells
    if any(map(_is_figure, lower)):
        return None
    # In a sheet, a cell that is merged downwards is in both rows.
    lower = ["" if upper[n : n + 1] == [cell] else cell for n, cell in enumerate(lower)]
    pairs = list(zip_longest(upper, lower, fillvalue=""))
    groups = [group for group, _ in pairs]
    spans = any(group and after in ("", group) for group, after in pairwise(groups))
    # A cell that is merged downwards, or that has no unit, leaves the one below it empty.
    stands_over_nothing = bool(upper[0] and not lower[0] and data[0])
    signs = spans + stands_over_nothing + _labels_figures(lower, data)
    if signs < 2 or not all(any(pair) for pair in pairs[1:]):
        return None
    names, group = [], ""
    for above, below in pairs:
        group = above or group
        names.append(f"{group} {below}".strip())
    return names


def _is_figure(cell: str) -> bool:
    """Whether a cell is a number or a date, and so hardly a column's name. A year may be one."""
    return bool(_FIGURE.fullmatch(cell)) and not _YEAR.fullmatch(cell)


def _labels_figures(labels: list[str], row: list[str]) -> bool:
    """Whether a row has no figures, and has words in columns where another row has figures."""
    above = [label for label, cell in zip(labels, row, strict=False) if _is_figure(cell)]
    has_words = any(label and not _YEAR.fullmatch(label) for label in above)
    return has_words and not any(map(_is_figure, labels))


def _as_text(rows: Iterable[Row]) -> str:
    return "\n".join(" ".join(filter(None, row.shown)) for row in rows)


def _sample(lines: Iterable[str]) -> list[str]:
    sample, room = [], _SAMPLE_CHARS
    for line in filterfalse(_FENCE.fullmatch, lines):
        sample.append(line[:room])
        room -= len(line)
        if room <= 0:
            break
    return sample


def _regularity(sample: list[str], delimiter: str) -> tuple[float, int]:
    """What share of the first rows `delimiter` cuts into equally many cells, and how many."""
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    widths = [len(row) for row in islice(filter(None, reader), _SAMPLE_ROWS)]
    for width, count in Counter(width for width in widths if width > 1).most_common(1):
        if widths[0] > 1 or 2 * count > len(widths):  # not just a character in some cells
            return count / len(widths), width
    return 0, 0


def _names(header: list[str]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = " ".join(cell.split()) or f"column {number}"
        while name in names:
            name = f"{name} {number}"
        names[name] = None
    return tuple(names)


def _count(line: str, characters: str) -> int:
    return sum(map(line.count, characters))


def _check_values(line: int, separators: int) -> None:
    """Refuse a record before it is built, as each value takes far more memory than its text."""
    if separators > MAX_RECORD_VALUES:
        raise OverLimit(
            f"the record on line {line} has more than the limit of {MAX_RECORD_VALUES:,} values"
        )


# Not `12e3`, which is more often a code.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})?")
_CODE = re.compile(r"0[0-9]+|[0-9]{20,}")  # digits that are a name, such as a postcode
_FORMATTED = re.compile(
    r"[-+]?([$€£¥] ?-?\d[\d.,]*|\d[\d.,]* ?[%€]|\d[\d.]*([,\xa0\u202f][\d.]+)+"
    r"|\d{1,3}( \d{3})+([.,]\d+)?|\d{1,3}(\.\d{3}){2}|\.\d+|[\uff10-\uff19][\d\uff0c\uff0e]*)"
)
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,(\d{1,2}|\d{4,})")
_THOUSANDS_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_UNSORTABLE_DATE = re.compile(
    r"(\d\d?[-/. ](\d\d?|[A-Z][a-z]{2,8})[-/. ]\d{4}|\d\d?/\d\d?/\d\d|\d{4}/\d\d?/\d\d?"
    r"|[A-Z][a-z]{2,8} \d\d?, \d{4})( [\d: APM]+)?"
)
_AS_NUMBER, _AS_DATE = "numbers like 1234.5", "dates like 2024-01-31"


def exact(record: Record) -> Record:
    """The record with a sheet's numbers as values, whatever their formats."""
    return record.exact if isinstance(record, _ShownRecord) else record


class ColumnTypes:
    """The types of a CSV file's columns: learned from all of its records, and then applied.

    Cells like `12` or `-3.5` become numbers. A column stays strings if it also holds `007`, or
    `1,234`, which could mean two things.
    """

    def __init__(self, delimiter: str) -> None:
        self._continental = delimiter == ";"
        self._codes: set[str] = set()
        self._decimal: set[str] = set()
        # For each column, a doubtful cell and how it should be written.
        self._points: dict[str, tuple[str, str]] = {}
        self._doubts: dict[str, tuple[str, str]] = {}

    def observe(self, record: Record) -> None:
        for name, cell in exact(record).items():
            if "," in cell and _DECIMAL_COMMA.fullmatch(cell):
                self._continental = True
            if _CODE.fullmatch(cell):
                self._codes.add(name)
            elif len(cell) >= 32 or name in self._doubts:
                continue
            elif _FORMATTED.fullmatch(cell):
                self._doubts[name] = cell, _AS_NUMBER
            elif _THOUSANDS_POINT.fullmatch(cell):
                self._points[name] = cell, _AS_NUMBER
            elif "." in cell and _NUMBER.fullmatch(cell):
                self._decimal.add(name)
            elif _UNSORTABLE_DATE.fullmatch(cell):
                self._doubts[name] = cell, _AS_DATE

    def convert(self, record: Record) -> Record:
        """Call this only once every record has been observed."""
        return {name: self._convert(name, cell) for name, cell in exact(record).items()}

    def warnings(self) -> list[str]:
        """One for each column that a range would filter wrongly."""
        return [
            f"column {name[:256]!r} holds {cell!r}, so `where` sees it as strings. To filter it by "
            f"range, write its {cure}."
            for name, (cell, cure) in self._doubtful.items()
        ]

    @cached_property
    def _doubtful(self) -> dict[str, tuple[str, str]]:
        # Where 12,5 is a number, 1.200 may well be twelve hundred; but not in a column with 12.5.
        points = self._points.items() if self._continental else ()
        return {name: doubt for name, doubt in points if name not in self._decimal} | self._doubts

    def _convert(self, name: str, cell: str) -> Any:
        if name in self._codes or name in self._doubtful or not _NUMBER.fullmatch(cell):
            return cell
        return msgspec.json.decode(cell)
