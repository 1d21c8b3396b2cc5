"""Presentations, a slide at a time. Only workers import this.

The library that reads text documents runs slides together, so that none could be cited.
"""

import re
from collections.abc import Iterator
from itertools import zip_longest
from xml.etree.ElementTree import Element

from sandbox.content.documents.document import Document, Options, join_parts, one_line
from sandbox.content.documents.package import Package
from sandbox.content.documents.tables import Merged, fill_down, markdown_table

_TITLES = {"title", "ctrTitle"}
# What every slide or page of notes repeats, as PowerPoint and as OpenDocument name it.
_FURNITURE = {"sldNum", "dt", "ftr", "hdr", "page-number", "date-time", "footer", "header"}


def read(package: Package, title: str, options: Options) -> Document:
    slides = _of_odp(package) if "content.xml" in package.names else _of_pptx(package)
    text = join_parts(slides, "slide", options)
    return Document(title, text, unit="slide" if options.for_search else None)


def _of_pptx(package: Package) -> Iterator[str]:
    main = "ppt/presentation.xml"
    parts = package.related(main)
    for entry in package.xml(main).iterfind("{*}sldIdLst/{*}sldId"):
        [id] = (value for key, value in entry.items() if key.endswith("}id"))
        related = package.related(parts[id])
        notes = (package.xml(name) for name in related.values() if "notesSlides/" in name)
        yield _slide(
            list(_blocks(package.xml(parts[id]), package, related)),
            [block for page in notes for block in _blocks(page, package, {})],
        )


def _of_odp(package: Package) -> Iterator[str]:
    for page in package.xml("content.xml").iterfind("{*}body/{*}presentation/{*}page"):
        notes = [
            block for each in page.iterfind("{*}notes") for block in _blocks(each, package, {})
        ]
        yield _slide(list(_blocks(page, package, {})), notes)


def _slide(blocks: list[str], notes: list[str]) -> str:
    blocks.sort(key=lambda block: not block.startswith("# "))  # the title goes first
    spoken = "\n".join(filter(None, notes))
    return "\n\n".join(filter(None, [*blocks, spoken and f"Notes: {spoken}"]))


def _blocks(parent: Element, package: Package, related: dict[str, str]) -> Iterator[str]:
    """The text of each shape, table and chart. The two formats' names for them don't clash."""
    for element in parent:
        name = _name(element)
        if name.endswith("Pr"):  # properties, which are most of a slide and hold no text
            continue
        placeholder = element.find("{*}nvSpPr/{*}nvPr/{*}ph") if name == "sp" else None
        role = _attribute(element, "class") if placeholder is None else placeholder.get("type")
        if role in _FURNITURE or name in ("notes", "Fallback", "annotation"):
            continue
        if role in _TITLES:
            yield (title := one_line(_text(element))) and f"# {title}"
        elif name in ("tbl", "table"):
            yield _table(element)
        elif name == "chart" and (part := related.get(_attribute(element, "id"))):
            yield from _chart(package.xml(part))
        elif name == "relIds" and (part := related.get(_attribute(element, "dm"))):
            yield _text(package.xml(part))  # SmartArt
        elif name == "object":  # a chart, with a table of its data
            part = f"{_attribute(element, 'href').removeprefix('./')}/content.xml"
            if part in package.names and part != "content.xml":
                yield from _blocks(package.xml(part), package, {})
        elif any(child.tag.endswith(("}p", "}list")) for child in element):
            yield re.sub(r"(?m)^(?=#|```|~~~)", r"\\", _text(element))
        else:
            yield from _blocks(element, package, related)


def _table(table: Element) -> str:
    cells = [
        [cell for cell in row if _name(cell) != "extLst"]
        for row in table.findall("{*}tr") or table.findall(".//{*}table-row")
    ]
    rows = [list(map(_text, row)) for row in cells]
    merged = (
        Merged(y, x, int(height))
        for y, row in enumerate(cells)
        for x, cell in enumerate(row)
        if (height := cell.get("rowSpan") or _attribute(cell, "number-rows-spanned")).isdecimal()
    )
    fill_down(rows, merged)
    return markdown_table(rows)


def _chart(root: Element) -> Iterator[str]:
    """A chart's title, and the table of its data."""

    def values(series: Element, *kinds: str) -> list[str]:
        found = [each for kind in kinds for each in series.iterfind(f"{{*}}{kind}//{{*}}pt")]
        points = {int(point.get("idx", 0)): point.findtext("{*}v", "") for point in found}
        return [points.get(index, "") for index in range(max(points, default=-1) + 1)]

    yield from map(_text, root.iterfind("{*}chart/{*}title"))
    if all_series := root.findall(".//{*}ser"):
        columns = [["", *values(all_series[0], "cat", "xVal")]]
        for series in all_series:
            columns.append([series.findtext("{*}tx//{*}v", ""), *values(series, "val", "yVal")])
        yield markdown_table(zip_longest(*columns, fillvalue=""))


def _text(element: Element) -> str:
    paragraphs = (
        "".join(_runs(each)).strip() for each in element.iter() if each.tag.endswith("}p")
    )
    return "\n".join(filter(None, paragraphs))


def _runs(element: Element) -> Iterator[str]:
    name = _name(element)
    if name in ("br", "line-break", "s", "tab"):
        yield "\n" if name in ("br", "line-break") else " "
    style = element.find("{*}rPr") if name in ("r", "fld") else None
    baseline = "" if style is None else style.get("baseline", "").strip("0%")
    mark = baseline and ("~" if baseline.startswith("-") else "^")
    yield mark
    # Between PowerPoint's elements there may be indentation, which is no text.
    is_text = name == "t" or "opendocument" in element.tag
    yield element.text or "" if is_text else ""
    for child in element:
        yield from _runs(child)
        yield child.tail or "" if is_text else ""
    yield mark


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _attribute(element: Element, name: str) -> str:
    return next((value for key, value in element.items() if key.endswith(f"}}{name}")), "")
