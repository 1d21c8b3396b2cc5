"""Gives the cells of a CSV file their types, where that is beyond doubt."""

import re
from functools import cached_property
from typing import Any

import msgspec

from sandbox.server.backends.resources.rag.engine.records import Record

# Not `12e3`, which is more often a code.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})?")
_CODE = re.compile(r"0[0-9]+|[0-9]{20,}")  # digits that are a name, such as a postcode
_FORMATTED = re.compile(
    r"[-+]?([$€£¥] ?-?\d[\d.,]*|\d[\d.,]* ?[%€]|\d[\d.]*([,\xa0\u202f][\d.]+)+"
    r"|\d{1,3}(\.\d{3}){2}|\.\d+|[\uff10-\uff19][\d\uff0c\uff0e]*)"
)
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,(\d{1,2}|\d{4,})")
_THOUSANDS_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_UNSORTABLE_DATE = re.compile(
    r"(\d\d?[-/. ](\d\d?|[A-Z][a-z]{2,8})[-/. ]\d{4}|\d\d?/\d\d?/\d\d|\d{4}/\d\d?/\d\d?"
    r"|[A-Z][a-z]{2,8} \d\d?, \d{4})( [\d: APM]+)?"
)
_AS_NUMBER, _AS_DATE = "numbers like 1234.5", "dates like 2024-01-31"


class ColumnTypes:
    """Learns from all of a table's records which columns to convert, and then converts them.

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
        for name, cell in record.items():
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
        return {name: self._convert(name, cell) for name, cell in record.items()}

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
