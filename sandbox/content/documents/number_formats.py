"""A spreadsheet's numbers as it shows them, such as 15% and $1,200.00. Only workers import this.

calamine gives only values. anydoc applies number formats, but leaves out hidden rows, columns and
sheets. So each format is looked up here, and anydoc is given a sheet of just the numbers.
"""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from typing import Any, TypeGuard
from xml.etree.ElementTree import Element, iterparse
from xml.sax.saxutils import quoteattr

import anydoc
import xlrd  # type: ignore[import-untyped]

from sandbox.content.documents.document import one_line
from sandbox.content.documents.package import Package, zipped

#: Gives the value in a row and a column, from 0, or None outside the sheet.
ValueAt = Callable[[int, int], object]
#: Given a sheet's name, yields the row, the column and the text of each number that has a format.
Formatter = Callable[[str, ValueAt], Iterator[tuple[int, int, str]]]
#: A format's code, or the id of one that is built in.
_Format = str | int

_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_FIRST_CUSTOM_ID = 164
_BATCH = 5_000  # numbers, as anydoc takes much memory for each
#: General, text, and the dates and times that calamine knows.
_PLAIN_IDS = {0, *range(14, 23), 45, 46, 47, 49}
_PLAIN_CODE = re.compile(r'(general|@|[^"]*yy.*)?', re.IGNORECASE)
_REFERENCE = re.compile(r"([A-Z]{1,3})(\d+)")
_DURATION = re.compile(r"(-?)PT(\d+)H(\d\d)M(\d\d)S")  # calamine leaves a long one so
#: What a column that is too narrow shows.
_CUT_SHORT = re.compile(r"#+|.*\d{6}E[-+]\d+")


def preload() -> None:
    _apply([("0%", 1.0)], from_1904=False)
    next(iterparse(io.BytesIO(b"<a/>")))


def formatter_of(data: bytes, package: Package | None) -> Formatter:
    if package is None:
        return _of_xls(data)
    return _of_ods(package) if "content.xml" in package.names else _of_xlsx(package)


def _of_xlsx(package: Package) -> Formatter:
    formats: dict[str, _Format] = {}
    workbook, parts = package.xml("xl/workbook.xml"), package.related("xl/workbook.xml")
    for name in (name for name in parts.values() if name.endswith("styles.xml")):
        styles = package.xml(name)
        codes = {f.get("numFmtId"): f.get("formatCode") for f in styles.iterfind("{*}numFmts/*")}
        for index, style in enumerate(styles.iterfind("{*}cellXfs/*")):
            id = style.get("numFmtId", "0")
            if not _is_plain(format := codes.get(id) or int(id)):
                formats[str(index)] = format
    sheets = {
        sheet.get("name"): parts.get(id)
        for sheet in workbook.iterfind("{*}sheets/*")
        for key, id in sheet.items()
        if key.endswith("}id")
    }

    def formatted(sheet: str) -> Iterator[tuple[int, int, _Format]]:
        y = -1
        for row in _elements(package, sheets[sheet] or "", "}row"):
            y, x = int(row.get("r", y + 2)) - 1, -1
            for cell in row:  # one that doesn't say where it is follows the last
                x = _column(at[1]) if (at := _REFERENCE.match(cell.get("r", ""))) else x + 1
                if format := formats.get(cell.get("s", "0")):
                    yield y, x, format

    from_1904 = any(
        each.get("date1904") in ("1", "true") for each in workbook.iterfind("{*}workbookPr")
    )
    return partial(_shown, formatted if formats else lambda _: iter(()), from_1904)


def _of_xls(data: bytes) -> Formatter:
    book = xlrd.open_workbook(
        file_contents=data,
        formatting_info=True,
        on_demand=True,
        ragged_rows=True,
        logfile=io.StringIO(),
        ignore_workbook_corruption=True,
    )
    formats: dict[int, _Format] = {}
    for index, style in enumerate(book.xf_list):
        known = book.format_map.get(style.format_key)
        format = (known and known.format_str) or style.format_key
        if style.format_key not in _PLAIN_IDS and not _is_plain(format):
            formats[index] = format

    def formatted(name: str) -> Iterator[tuple[int, int, _Format]]:
        sheet: Any = book.sheet_by_name(name)
        for y in range(sheet.nrows):
            for x, cell in enumerate(sheet.row(y)):
                if format := formats.get(cell.xf_index):
                    yield y, x, format
        book.unload_sheet(name)

    return partial(_shown, formatted, bool(book.datemode))


def _of_ods(package: Package) -> Formatter:
    """OpenDocument saves each cell's text beside its value."""
    sheets: dict[str, list[tuple[range, range, str]]] = {}
    texts: list[tuple[range, range, str]] = []
    y = 0
    for element in _elements(package, "content.xml", f"{TABLE}table-row", f"{TABLE}table"):
        if element.tag == f"{TABLE}table":
            sheets[element.get(f"{TABLE}name", "")], texts, y = texts, [], 0
            continue
        x, height = 0, int(element.get(f"{TABLE}number-rows-repeated", 1))
        for cell in element:
            width = int(cell.get(f"{TABLE}number-columns-repeated", 1))
            if text := _ods_text(cell):
                texts.append((range(y, y + height), range(x, x + width), text))
            x += width
        y += height
    return lambda sheet, value_at: (
        (y, x, text)
        for rows, columns, text in sheets.get(sheet, ())
        for y, x in product(rows, columns)
        if value_at(y, x) is not None
    )


def _ods_text(cell: Element) -> str:
    if duration := _DURATION.fullmatch(cell.get(f"{_OFFICE}time-value", "")):
        return duration.expand(r"\1\2:\3:\4")
    if cell.get(f"{_OFFICE}value") is None:
        return ""
    text = one_line(" ".join("".join(p.itertext()) for p in cell if p.tag.endswith("}p")))
    return "" if _CUT_SHORT.fullmatch(text) else text


def is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)  # and not bool


def _elements(package: Package, part: str, *endings: str) -> Iterator[Element]:
    """The elements whose tags end so, each emptied after its turn, as a sheet may be huge."""
    with package.open(part) as file:
        for _, element in iterparse(file):
            if element.tag.endswith(endings):
                yield element
                element.clear()


def _is_plain(format: _Format) -> bool:
    return format in _PLAIN_IDS if isinstance(format, int) else bool(_PLAIN_CODE.fullmatch(format))


def _column(letters: str) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _shown(
    formatted: Callable[[str], Iterator[tuple[int, int, _Format]]],
    from_1904: bool,
    sheet: str,
    value_at: ValueAt,
) -> Iterator[tuple[int, int, str]]:
    cells = ((y, x, f, n) for y, x, f in formatted(sheet) if is_number(n := value_at(y, x)))
    while batch := list(islice(cells, _BATCH)):
        texts = _apply([(format, number) for _, _, format, number in batch], from_1904)
        # A number that its format hides keeps its value, as one in a hidden row does.
        yield from ((y, x, text) for (y, x, _, _), text in zip(batch, texts, strict=True) if text)


def _apply(numbers: list[tuple[_Format, float]], from_1904: bool) -> list[str]:
    """Each number in its format. A workbook counts its dates from 1900 or from 1904."""
    styles = {format: n for n, format in enumerate(dict.fromkeys(each for each, _ in numbers))}
    ids = {f: f if isinstance(f, int) else _FIRST_CUSTOM_ID + n for f, n in styles.items()}
    codes = "".join(
        f'<numFmt numFmtId="{id}" formatCode={quoteattr(format)}/>'
        for format, id in ids.items()
        if isinstance(format, str)
    )
    xfs = "".join(f'<xf numFmtId="{id}"/>' for id in ids.values())
    # Each row begins with a 0, so that none is left out for being empty.
    rows = "".join(
        f'<row><c><v>0</v></c><c s="{styles[format] + 1}"><v>{value!r}</v></c></row>'
        for format, value in numbers
    )
    workbook = {
        "xl/workbook.xml": f'<workbook {_MAIN} xmlns:r="{_RELATIONS}">'
        f'<workbookPr date1904="{from_1904:d}"/>'
        '<sheets><sheet name="S" r:id="s"/></sheets></workbook>',
        "xl/_rels/workbook.xml.rels": '<Relationships xmlns="http://schemas.openxmlformats.org'
        f'/package/2006/relationships"><Relationship Id="s" Type="{_RELATIONS}/worksheet" '
        'Target="sheet.xml"/></Relationships>',
        "xl/styles.xml": f"<styleSheet {_MAIN}><numFmts>{codes}</numFmts>"
        f'<cellXfs><xf numFmtId="0"/>{xfs}</cellXfs></styleSheet>',
        "xl/sheet.xml": f"<worksheet {_MAIN}><sheetData>{rows}</sheetData></worksheet>",
    }
    [table] = filter(None, (b.table for b in anydoc.to_document(zipped(workbook), "xlsx").blocks))
    return [one_line(_text(row[1].cell)) if row[1:] else "" for row in table.grid]


def _text(cell: anydoc.Cell | None) -> str:
    blocks = cell.blocks if cell else []
    return "".join(inline.text or "" for block in blocks for inline in block.content or ())
