"""PDFs, as plain text in reading order."""

import ctypes
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from sandbox.content.documents.document import (
    MAX_HEADING_CHARS,
    PAGE_BREAK,
    Document,
    Heading,
    Options,
    join_parts,
    one_line,
)
from sandbox.content.documents.pdf_fonts import install_fallback_font
from sandbox.content.documents.pdf_layout import LINE_END_HYPHEN, Line, lines_of
from schemas.errors import ToolError

#: A heading's page, from 0, its level and its text.
_Title = tuple[int, int, str]

_BROKEN_WORD = re.compile(rf"\b(\w+){LINE_END_HYPHEN}(\w+)")
_SCAN = "[Only a picture, which needs OCR]"
_MAX_BOOKMARKS = 20_000
_LARGER = 1.15  # how much larger than the body's type a heading's is


def preload() -> None:
    install_fallback_font()


def read(data: bytes, options: Options) -> Document:
    import pypdfium2  # type: ignore[import-untyped]

    pages, scanned = [], []
    sizes = Counter[float]()
    short_lines: list[tuple[int, Line]] = []
    try:
        with closing(pypdfium2.PdfDocument(data)) as pdf:
            pdf.init_forms()
            title = pdf.get_metadata_value("Title").strip()
            bookmarks = list(_bookmarks(pdf)) if options.for_search else []
            for index, page in enumerate(pdf):
                with closing(page):
                    lines = lines_of(page, with_sizes=options.for_search and not bookmarks)
                    if not lines and any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])):
                        scanned.append(index)
                    text = "\n".join(
                        [*(line.text for line in lines), *dict.fromkeys(_filled_in(page))]
                    )
                text = re.sub(rf"\r\n?|{PAGE_BREAK}", "\n", text).strip()
                pages.append(text.replace(f"{LINE_END_HYPHEN}\n", LINE_END_HYPHEN))
                for line in (line for line in lines if line.size):
                    sizes[line.size] += len(line.text)
                    short_lines += [(index, line)] if len(line.text) <= 100 else []
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise ToolError("The PDF is protected by a password.") from None
        raise ToolError("The file is not a PDF, or it is damaged.") from None
    if not any(pages):
        raise ToolError("The PDF holds no text. If it is a scan, run OCR on it first.")

    pages = _join_hyphenated(PAGE_BREAK.join(pages)).split(PAGE_BREAK)
    if not options.for_search:
        for index in scanned:  # which may have been typed on
            pages[index] = f"{_SCAN}\n{pages[index]}".rstrip()
        return Document(title, join_parts(pages, "page", options))
    numbers = ", ".join(str(index + 1) for index in scanned[:20]) + (
        ", ..." if scanned[20:] else ""
    )
    return Document(
        title,
        join_parts(pages, "page", options),
        (f"these pages are only pictures, and need OCR: {numbers}",) if scanned else (),
        unit="page",
        headings=_locate(bookmarks or _in_large_type(short_lines, sizes), pages),
    )


def _bookmarks(pdf: Any) -> Iterator[_Title]:
    for bookmark in islice(pdf.get_toc(), _MAX_BOOKMARKS):
        if (target := bookmark.get_dest()) and (index := target.get_index()) is not None:
            yield index, bookmark.level + 1, bookmark.get_title()


def _in_large_type(lines: list[tuple[int, Line]], sizes: Counter[float]) -> list[_Title]:
    """The lines that look like headings. The larger the type, the higher the level."""
    body = max(sizes, key=sizes.__getitem__, default=0)
    larger = sorted((size for size in sizes if size >= _LARGER * body), reverse=True)
    levels = {size: level for level, size in enumerate(larger, 1)}
    return [(index, levels[line.size], line.text) for index, line in lines if line.size in levels]


def _locate(titles: list[_Title], pages: list[str]) -> tuple[Heading, ...]:
    """Find each title at the start of a line of its page, perhaps after its number."""
    starts = [0]
    for page in pages:
        starts.append(starts[-1] + len(page) + len(PAGE_BREAK))
    first_lines = [re.sub(r"\d+", "", page.partition("\n")[0]) for page in pages]
    repeats = Counter(first_lines)
    headings: dict[int, Heading] = {}
    for index, level, title in titles:
        title = one_line(title)[:MAX_HEADING_CHARS]
        # Bookmarks and pages differ in their numbering, quotes and spaces.
        words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"^[\d. ]+", "", title))
        if not words or not 0 <= index < len(pages):
            continue
        pattern = r"^(?:\w+ )?[\d. ]{0,20}\W{0,3}" + r"[\W_]{0,9}".join(words[:12])
        page = pages[index]
        # A line that is just the title is a better match than one that begins with it.
        found = [
            (len(match[1]) > 3, match.start())
            for match in re.finditer(pattern + r"(.*)", page, re.MULTILINE | re.IGNORECASE)
            if starts[index] + match.start() not in headings
        ]
        if found:
            offset = min(found)[1]
            if offset == page.find("\n") + 1 and repeats[first_lines[index]] > 1:
                offset = 0 if starts[index] not in headings else offset  # under a running head
            headings[starts[index] + offset] = Heading(starts[index] + offset, level, title)
    return tuple(headings[offset] for offset in sorted(headings))


def _filled_in(page: Any) -> Iterator[str]:
    """What was typed onto a page or into its form, which is no part of the page's own text."""
    from pypdfium2 import raw

    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        hidden = raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN
        kind = None if hidden else raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_FREETEXT:
            yield _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET and page.formenv:
            field = page.formenv, annotation
            if value := _string(raw.FPDFAnnot_GetFormFieldValue, *field):
                label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, *field)
                yield f"{label or _string(raw.FPDFAnnot_GetFormFieldName, *field)}: {value}"
        raw.FPDFPage_CloseAnnot(annotation)


def _string(get: Callable[..., int], *arguments: object) -> str:
    """Read a UTF-16 string from PDFium, which is asked for its size and then for its bytes."""
    size = get(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    get(*arguments, buffer, size)
    return bytes(buffer).decode("utf-16-le", errors="replace").rstrip("\0")


def _join_hyphenated(text: str) -> str:
    """Make "infor-mation" whole if the text has that word elsewhere, and leave "well-known"."""
    if LINE_END_HYPHEN not in text:
        return text
    words = set(re.findall(r"\w+", text.lower()))

    def join(broken: re.Match[str]) -> str:
        whole = broken[1] + broken[2]
        return whole if whole.lower() in words else broken[0]

    return _BROKEN_WORD.sub(join, text).replace(LINE_END_HYPHEN, "-")
