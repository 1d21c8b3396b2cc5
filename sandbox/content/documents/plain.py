"""Text files."""

from sandbox.content.documents.document import Document, Options


def preload() -> None:
    decode(b"text", None)


def read(data: bytes, options: Options) -> Document:
    return Document("", decode(data, options.charset).replace("\r\n", "\n"))


def decode(data: bytes, charset: str | None, *, html: bool = False) -> str:
    """Decode as a browser does: by byte order mark, `charset`, HTML's `<meta>`, or the bytes."""
    from w3lib.encoding import html_to_unicode, to_unicode

    header = charset and f"text/html; charset={charset}"
    if html:
        return html_to_unicode(header, data)[1]
    # Other text may quote a <meta charset>, which says nothing about the text itself.
    encoding, _ = html_to_unicode(header, data.replace(b"<", b" "))
    return to_unicode(data, encoding).removeprefix("\ufeff")
