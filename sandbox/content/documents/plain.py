"""Bytes to text."""

from sandbox.content.documents.document import Document, convert_in_worker


async def bytes_to_text(
    data: bytes, *, charset: str | None = None, timeout: float = 30
) -> Document:
    """Read a text file of any kind, in the encoding that `decode` finds."""
    return await convert_in_worker(_convert, data, charset, preload=_preload, timeout=timeout)


def decode(data: bytes, charset: str | None, *, html: bool = False) -> str:
    """Decode as a browser does: by byte order mark, `charset`, HTML's `<meta>`, or the bytes."""
    from w3lib.encoding import html_to_unicode, to_unicode

    header = charset and f"text/html; charset={charset}"
    if html:
        return html_to_unicode(header, data)[1]
    # Other text may quote a <meta charset>, which says nothing about the text itself.
    encoding, _ = html_to_unicode(header, data.replace(b"<", b" "))
    return to_unicode(data, encoding).removeprefix("\ufeff")


def _preload() -> None:
    decode(b"text", None)


def _convert(data: bytes, charset: str | None) -> Document:
    return Document("", decode(data, charset).replace("\r\n", "\n"))
