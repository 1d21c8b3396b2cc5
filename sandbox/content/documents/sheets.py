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

_UNCOMPUTED = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_NEVER_COMPUTED = (
    "its formulas were never computed, so their cells are empty. Open and save it in a "
    "spreadsheet program"
)


def read(data: bytes, package: Package | None, title: str, options: Options) -> Document:
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    tables, sheets = [], []
    for about in workbook.sheets_metadata:
        if about.typ != SheetTypeEnum.WorkSheet:
            continue
        sheet = workbook.get_sheet_by_name(about.name)
        rows = [list(map(_text, row)) for row in sheet.to_python(preserve_errors=True)]
        if not rows:
            continue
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


def _text(value: object) -> str:
    if isinstance(value, str):
        return one_line(value)
    if isinstance(value, float):
        return f"{value:.15g}"  # all the digits that spreadsheets keep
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
