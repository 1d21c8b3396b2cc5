"""Gives the cells of a CSV file their types, where that is beyond doubt."""

import re
from itertools import chain
from typing import Any

import msgspec

from sandbox.server.backends.resources.rag.engine.records import Table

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


def with_types(table: Table) -> tuple[list[dict[str, Any]], list[str]]:
    """The records, with cells like `12` or `-3.5` as numbers; and warnings.

    A column stays strings if it also holds `007`, or `1,234`, which could mean two things.
    There is a warning for each column that a range would filter wrongly.
    """
    # Where 12,5 is a number, 1.200 may well be twelve hundred; but not in a column with 12.5.
    continental = table.delimiter == ";" or any(
        _DECIMAL_COMMA.fullmatch(cell) for record in table.records for cell in record.values()
    )
    codes, decimal, points, doubts = set(), set(), {}, {}
    for name, cell in chain.from_iterable(record.items() for record in table.records):
        if _CODE.fullmatch(cell):
            codes.add(name)
        elif len(cell) >= 32 or name in doubts:
            continue
        elif _FORMATTED.fullmatch(cell):
            doubts[name] = cell, _AS_NUMBER
        elif continental and _THOUSANDS_POINT.fullmatch(cell):
            points[name] = cell, _AS_NUMBER
        elif "." in cell and _NUMBER.fullmatch(cell):
            decimal.add(name)
        elif _UNSORTABLE_DATE.fullmatch(cell):
            doubts[name] = cell, _AS_DATE
    doubts = {name: doubt for name, doubt in points.items() if name not in decimal} | doubts
    strings = codes | doubts.keys()

    def typed(name: str, cell: str) -> Any:
        return cell if name in strings or not _NUMBER.fullmatch(cell) else msgspec.json.decode(cell)

    warnings = [
        f"column {name[:256]!r} holds {cell!r}, so `where` sees it as strings. To filter it by "
        f"range, write its {cure}."
        for name, (cell, cure) in doubts.items()
    ]
    return [{name: typed(name, cell) for name, cell in r.items()} for r in table.records], warnings
