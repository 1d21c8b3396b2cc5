"""Reads the records of CSV and JSON Lines files."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from sandbox.server.backends.resources.rag.settings import MAX_FILE_BYTES, MAX_RECORDS
from schemas.errors import OverLimit, ToolError

Record = dict[str, Any]

csv.field_size_limit(MAX_FILE_BYTES)
_DECLARED = re.compile(r"sep=(.)$", re.IGNORECASE | re.MULTILINE)  # Excel's way to say it
_SAMPLE_ROWS = 200


class Table(msgspec.Struct):
    """The rows under a header, and any title or notes above it."""

    records: list[Record]
    heading: str
    delimiter: str


def read_json_lines(text: str) -> list[Record]:
    records = []
    for number, line in enumerate(io.StringIO(text), 1):
        if line.isspace():
            continue
        try:
            value = msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ToolError(f"line {number} is not one JSON value: {error}") from None
        records.append(value if isinstance(value, dict) else {"text": value})
        _check_count(len(records))
    return records


def read_csv(text: str) -> Table:
    if declared := _DECLARED.match(text):
        text, delimiter = text[declared.end() :], declared[1]
    else:
        delimiter = max(",\t;|", key=lambda delimiter: _evenness(text, delimiter))
    try:
        rows = list(islice(_rows(text, delimiter, '"'), MAX_RECORDS + 2))
    except ToolError:
        if delimiter != "\t":
            raise
        # Spreadsheets quote between tabs too, but to databases and data sets a quote is text.
        rows = list(islice(_rows(text, delimiter, None), MAX_RECORDS + 2))
    _check_count(len(rows) - 1)
    if not rows:
        return Table([], "", delimiter)

    # A title fills a cell or two. A header reaches about as far as the rows below it.
    width = Counter(len(cells) for _, cells in rows[:_SAMPLE_ROWS]).most_common(1)[0][0]
    top = next(index for index, (_, cells) in enumerate(rows) if 2 * len(cells) > width)
    names = _names(rows[top][1])
    records = []
    for line, cells in rows[top + 1 :]:
        if len(cells) > len(names):
            raise ToolError(
                f"line {line} has {len(cells)} cells, but the header on line {rows[top][0]} has "
                f"{len(names)}; name every column, and quote cells that contain {delimiter!r}"
            )
        records.append({name: cell for name, cell in zip(names, cells, strict=False) if cell})
    heading = "\n".join(" ".join(filter(None, cells)) for _, cells in rows[:top])
    return Table(records, heading, delimiter)


def _rows(text: str, delimiter: str, quote: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each row that isn't blank, with its line number and without empty cells at its end."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ToolError(f"the quotes in the row on line {line} don't pair up ({error})") from None


def _evenness(text: str, delimiter: str) -> tuple[float, int]:
    """What share of the first rows `delimiter` cuts into equally many cells, and how many."""
    reader = csv.reader(io.StringIO(text[: 2**20]), delimiter=delimiter, skipinitialspace=True)
    widths = [len(row) for row in islice(filter(None, reader), _SAMPLE_ROWS)]
    for width, count in Counter(width for width in widths if width > 1).most_common(1):
        if widths[0] > 1 or 2 * count > len(widths):  # not just a character in some cells
            return count / len(widths), width
    return 0, 0


def _names(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = " ".join(cell.split()) or f"column {number}"
        while name in names:
            name = f"{name} {number}"
        names[name] = None
    return list(names)


def _check_count(records: int) -> None:
    if records > MAX_RECORDS:
        raise OverLimit(f"more than the limit of {MAX_RECORDS:,} records; split it")
