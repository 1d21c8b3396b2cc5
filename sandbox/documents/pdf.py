"""PDF to plain text."""

import re
from contextlib import closing

from sandbox.documents.document import PAGE_BREAK, Document
from sandbox.documents.worker import convert_in_worker
from schemas.errors import ToolError

_LINE_END_HYPHEN = "\ufffe"  # as PDFium reports it
_BROKEN_WORD = re.compile(rf"\b(\w+){_LINE_END_HYPHEN}(\w+)")


async def pdf_to_text(data: bytes, *, timeout: float = 60) -> Document:
    """Extract a PDF's text, with a `PAGE_BREAK` between pages, empty ones included.

    Raises:
        ToolError: The file is damaged, locked, only pictures, too large or too slow to read.
    """
    return await convert_in_worker(_convert, data, timeout)


def _convert(data: bytes) -> Document:
    import pypdfium2  # type: ignore[import-untyped]

    try:
        with closing(pypdfium2.PdfDocument(data)) as pdf:
            title = pdf.get_metadata_value("Title")
            pages = []
            for page in pdf:
                with closing(page):
                    text = page.get_textpage().get_text_range()
                pages.append(text.replace("\r\n", "\n").replace(PAGE_BREAK, "\n").strip())
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise ToolError("The PDF is protected by a password.") from None
        raise ToolError("The file is not a PDF, or it is damaged.") from None
    if not any(pages):
        raise ToolError("The PDF holds no text. If it is a scan, run OCR on it first.")
    return Document(title.strip(), _mend_words(PAGE_BREAK.join(pages)))


def _mend_words(text: str) -> str:
    """Make "infor-mation" whole if the text has that word elsewhere, and leave "well-known"."""
    if _LINE_END_HYPHEN not in text:
        return text
    words = {match[0].lower() for match in re.finditer(r"\w+", text)}

    def mend(broken: re.Match[str]) -> str:
        whole = broken[1] + broken[2]
        return whole if whole.lower() in words else broken[0]

    return _BROKEN_WORD.sub(mend, text).replace(_LINE_END_HYPHEN, "-")
