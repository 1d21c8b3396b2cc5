"""Spreadsheets: as Markdown tables, or for search as CSV. Only workers import this."""

import csv
import datetime
import io
import re

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum

from sandbox.content.documents.document import (
    MAX_HEADING_CHARS,
    Document,
    Options,
    Sheet,
    markdown_table,
    one_line,
)
from sandbox.content.documents.package import Package

_Cell = tuple[int, int]  # its row and column, from 0

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_SPANS_ROWS = re.compile(rb'number-rows-spanned="(?!1")')
_UNCOMPUTED = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_NEVER_COMPUTED = (
    "its formulas were never computed, so their cells are empty. Open and save it in a "
    "spreadsheet program"
)


def read(data: bytes, package: Package | None, title: str, options: Options) -> Document:
    is_ods = package is not None and "content.xml" in package.names
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    merged_in_ods = _merged_in_ods(package) if package and is_ods else {}
    tables, sheets = [], []
    for about in workbook.sheets_metadata:
        if about.typ != SheetTypeEnum.WorkSheet:
            continue
        sheet = workbook.get_sheet_by_name(about.name, load_merged_cells=not is_ods)
        rows = [list(map(_text, row)) for row in sheet.to_python(preserve_errors=True)]
        if not rows:
            continue
        merged = merged_in_ods.get(about.name) if is_ods else sheet.merged_cell_ranges
        _fill_down(rows, sheet.start or (0, 0), merged or [])
        name = one_line(about.name)[:MAX_HEADING_CHARS]
        if options.for_search:
            file = io.StringIO()
            file.write("\n" * (sheet.start or (0, 0))[0])
            csv.writer(file, lineterminator="\n").writerows(rows)
            sheets.append(Sheet(name, file.getvalue()))
        else:
            tables.append(f"[Sheet {name}]\n\n{markdown_table(rows)}")
    warnings = (_NEVER_COMPUTED,) if package and _was_never_computed(package) else ()
    return Document(title, "\n\n".join(tables), warnings, sheets=tuple(sheets))


def _fill_down(rows: list[list[str]], start: _Cell, merged: list[tuple[_Cell, _Cell]]) -> None:
    """Repeat a merged cell's value in each of its rows that holds anything else."""
    for (top, left), (bottom, _) in merged:
        top, bottom, left = top - start[0], bottom - start[0], left - start[1]
        if 0 <= top < len(rows) and 0 <= left < len(rows[top]):
            for row in filter(any, rows[top + 1 : bottom + 1]):
                row[left] = rows[top][left]


def _merged_in_ods(package: Package) -> dict[str, list[tuple[_Cell, _Cell]]]:
    """Each sheet's cells that span rows, which the library doesn't report for this format."""
    if not _SPANS_ROWS.search(package.read("content.xml")):
        return {}
    merged: dict[str, list[tuple[_Cell, _Cell]]] = {}
    for table in package.xml("content.xml").iter(f"{_TABLE}table"):
        found = merged[table.get(f"{_TABLE}name", "")] = []
        y = 0
        for row in table.iter(f"{_TABLE}table-row"):
            x = 0
            for cell in row:
                if (height := int(cell.get(f"{_TABLE}number-rows-spanned", 1))) > 1:
                    found.append(((y, x), (y + height - 1, x)))
                x += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
            y += int(row.get(f"{_TABLE}number-rows-repeated", 1))
    return merged


def _text(value: object) -> str:
    if isinstance(value, str):
        return one_line(value)
    if isinstance(value, float):
        # A long whole number is often an id. Of others, spreadsheets keep 15 digits.
        return f"{value:.0f}" if 1e15 <= abs(value) <= 2**53 else f"{value:.15g}"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return value.value if isinstance(value, CellError) else str(value)


def _was_never_computed(package: Package) -> bool:
    """Whether it has formulas without values, as libraries write them."""
    for name in package.names:
        if name.startswith("xl/worksheets/sheet"):
            with package.open(name) as part:
                xml = part.read(2**20)
            # A formula whose value is the empty string says that its type is a string.
            for match in _UNCOMPUTED.finditer(xml):
                if b't="str"' not in xml[xml.rfind(b"<c ", 0, match.start()) : match.start()]:
                    return True
    return False
