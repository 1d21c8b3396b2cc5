"""Spreadsheets: as Markdown tables, or for search as CSV. Only workers import this."""

import csv
import datetime
import io
import math
import re
from collections.abc import Sequence
from functools import cache, partial

from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum

from sandbox.content.documents import number_formats
from sandbox.content.documents.document import (
    MAX_HEADING_CHARS,
    SHOWN_AS,
    Document,
    Options,
    Sheet,
    one_line,
)
from sandbox.content.documents.number_formats import TABLE, Formatter, is_number
from sandbox.content.documents.package import Package
from sandbox.content.documents.tables import Merged, fill_down, markdown_table

_SPANS_ROWS = re.compile(rb'number-rows-spanned="(?!1")')
_DATE = re.compile(r"\d{4}-\d\d-\d\d( |$)")
_NEGATIVE = re.compile(r"[-\u2212]|\(\D*[\d,.]+\D*\)")
_NOT_OF_NUMBER = re.compile(r"[^0-9.]")
_UNCOMPUTED = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_NEVER_COMPUTED = (
    "its formulas were never computed, so their cells are empty. Open and save it in a "
    "spreadsheet program"
)
_UNFORMATTED = "its number formats can't be read, so 15% is given as 0.15. Save it anew, as XLSX"


def read(data: bytes, package: Package | None, title: str, options: Options) -> Document:
    is_ods = package is not None and "content.xml" in package.names
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    merged_in_ods = _merged_in_ods(package) if package and is_ods else {}
    formatter = cache(partial(number_formats.formatter_of, data, package))
    warnings = [_NEVER_COMPUTED] if package and _was_never_computed(package) else []
    tables, sheets = [], []
    for about in workbook.sheets_metadata:
        if about.typ != SheetTypeEnum.WorkSheet:
            continue
        sheet = workbook.get_sheet_by_name(about.name, load_merged_cells=not is_ods)
        if not (values := sheet.to_python(preserve_errors=True)):
            continue
        rows = [list(map(_text, row)) for row in values]
        top, left = sheet.start or (0, 0)
        try:
            _apply_formats(formatter(), sheet, values, rows, options.for_search)
        except MemoryError:
            raise
        except Exception:  # other parsers read the formats, and may fail where calamine did not
            warnings += [] if _UNFORMATTED in warnings else [_UNFORMATTED]
        merged = merged_in_ods.get(about.name, []) if is_ods else _merged(sheet)
        fill_down(rows, (Merged(y - top, x - left, height) for y, x, height in merged))
        name = one_line(about.name)[:MAX_HEADING_CHARS]
        if options.for_search:
            file = io.StringIO()
            file.write("\n" * top)
            csv.writer(file, lineterminator="\n").writerows(rows)
            sheets.append(Sheet(name, file.getvalue()))
        else:
            tables.append(f"[Sheet {name}]\n\n{markdown_table(rows)}")
    return Document(title, "\n\n".join(tables), tuple(warnings), sheets=tuple(sheets))


def _apply_formats(
    formatter: Formatter,
    sheet: CalamineSheet,
    values: Sequence[Sequence[object]],
    rows: list[list[str]],
    with_values: bool,
) -> None:
    """Replace the text of the numbers in `rows` with what their formats show."""
    top, left = sheet.start or (0, 0)

    def value_at(y: int, x: int) -> object:
        is_inside = 0 <= y - top < len(values) and 0 <= x - left < len(values[0])
        return values[y - top][x - left] if is_inside else None

    for y, x, shown in formatter(sheet.name, value_at):
        row = rows[y - top]
        exact = row[x - left]
        if shown != exact and is_number(value := value_at(y, x)) and not _DATE.match(shown):
            shown = shown if _is_exact(shown, value) else f"{shown} (={exact})"
            shown = f"{exact}{SHOWN_AS}{shown}" if with_values else shown
        row[x - left] = shown


def _is_exact(shown: str, value: float) -> bool:
    """Whether the text tells the value. A format may round, scale, or show a minus only as red."""
    if value < 0 and not _NEGATIVE.search(shown):
        return False
    try:
        number = float(_NOT_OF_NUMBER.sub("", shown))
    except ValueError:
        return False
    return math.isclose(number / 100 if "%" in shown else number, abs(value), rel_tol=1e-15)


def _merged(sheet: CalamineSheet) -> list[Merged]:
    return [Merged(y, x, last - y + 1) for (y, x), (last, _) in sheet.merged_cell_ranges]


def _merged_in_ods(package: Package) -> dict[str, list[Merged]]:
    """Each sheet's cells that span rows, which the library doesn't report for this format."""
    if not _SPANS_ROWS.search(package.read("content.xml")):
        return {}
    merged: dict[str, list[Merged]] = {}
    for table in package.xml("content.xml").iter(f"{TABLE}table"):
        found = merged[table.get(f"{TABLE}name", "")] = []
        y = 0
        for row in table.iter(f"{TABLE}table-row"):
            x = 0
            for cell in row:
                if (height := int(cell.get(f"{TABLE}number-rows-spanned", 1))) > 1:
                    found.append(Merged(y, x, height))
                x += int(cell.get(f"{TABLE}number-columns-repeated", 1))
            y += int(row.get(f"{TABLE}number-rows-repeated", 1))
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
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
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
