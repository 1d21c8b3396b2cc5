"""Bytes to text."""

from functools import partial

from sandbox.documents.document import Document
from sandbox.documents.worker import convert_in_worker


async def bytes_to_text(
    data: bytes, *, charset: str | None = None, timeout: float = 30
) -> Document:
    """Read a text file of any kind, in the encoding that `decode` finds."""
    return await convert_in_worker(partial(_convert, charset=charset), data, timeout)


def decode(data: bytes, charset: str | None) -> str:
    """Decode as a browser does: by byte order mark, `charset`, declaration, or the bytes."""
    from w3lib.encoding import html_to_unicode

    return html_to_unicode(charset and f"text/html; charset={charset}", data)[1]


def _convert(data: bytes, charset: str | None) -> Document:
    return Document("", decode(data, charset).replace("\r\n", "\n"))
