"""PDF to plain text."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from sandbox.content.documents.document import PAGE_BREAK, Document, convert_in_worker
from sandbox.content.documents.pdf_fonts import install_fallback_font
from schemas.errors import ToolError

_LINE_END_HYPHEN = "\ufffe"  # as PDFium reports it
_BROKEN_WORD = re.compile(rf"\b(\w+){_LINE_END_HYPHEN}(\w+)")


async def pdf_to_text(data: bytes, *, timeout: float = 60) -> Document:
    """Extract a PDF's text, with a `PAGE_BREAK` between pages, empty ones included.

    Raises:
        ToolError: The file is damaged, locked, only pictures, too large or too slow to read.
    """
    return await convert_in_worker(_convert, data, preload=install_fallback_font, timeout=timeout)


def _convert(data: bytes) -> Document:
    import pypdfium2  # type: ignore[import-untyped]

    try:
        with closing(pypdfium2.PdfDocument(data)) as pdf:
            pdf.init_forms()
            title = pdf.get_metadata_value("Title")
            pages, scanned = [], []
            for number, page in enumerate(pdf, 1):
                with closing(page):
                    text = page.get_textpage().get_text_range().strip()
                    if not text and any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])):
                        scanned.append(number)
                    text = "\n".join([text, *dict.fromkeys(_filled_in(page))]).strip()
                pages.append(re.sub(rf"\r\n?|{PAGE_BREAK}", "\n", text))
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise ToolError("The PDF is protected by a password.") from None
        raise ToolError("The file is not a PDF, or it is damaged.") from None
    if not any(pages):
        raise ToolError("The PDF holds no text. If it is a scan, run OCR on it first.")
    return Document(title.strip(), _join_hyphenated(PAGE_BREAK.join(pages)), tuple(scanned))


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
    if _LINE_END_HYPHEN not in text:
        return text
    words = {match[0].lower() for match in re.finditer(r"\w+", text)}

    def join(broken: re.Match[str]) -> str:
        whole = broken[1] + broken[2]
        return whole if whole.lower() in words else broken[0]

    return _BROKEN_WORD.sub(join, text).replace(_LINE_END_HYPHEN, "-")
