"""Text files."""

import re
from typing import TypeVar

import msgspec

from sandbox.content.documents.document import Document, Options

T = TypeVar("T")

_ASCII = bytes(range(128))
_FEW_LETTERS = 3
_WESTERN_SITE = "https://example.uk/"  # the guess leans towards a site's country
_MAX_STRINGS = 1_000_000  # to look past for a NaN
_STRING_OR_NAN = re.compile(r'"(?:[^"\\]|\\.)*+"?|(NaN|-?Infinity)')


def preload() -> None:
    decode(b"text", None)


def read(data: bytes, options: Options) -> Document:
    return Document("", decode(data, options.charset).replace("\r\n", "\n"))


def decode(data: bytes, charset: str | None, *, html: bool = False) -> str:
    """Decode as a browser does: by byte order mark, `charset`, HTML's `<meta>`, or the bytes."""
    from w3lib.encoding import html_to_unicode, to_unicode

    # Other text may quote a <meta charset>, which says nothing about the text itself. And
    # without the space, a last "é" in Latin-1 passes for UTF-8 that was cut short.
    sample = (data if html else data.replace(b"<", b" ")) + b" "
    # So few say little: English with only "£" would be taken for Polish with only "Ł".
    is_unclear = len(set(data.translate(None, _ASCII)[:1000])) <= _FEW_LETTERS
    header = charset and f"text/html; charset={charset}"
    encoding, _ = html_to_unicode(header, sample, url=_WESTERN_SITE if is_unclear else None)
    return to_unicode(data, encoding).removeprefix("\ufeff")


def decode_json(text: str, type: type[T]) -> T:
    """Decode JSON. NaN and Infinity, which Python writes although JSON has none, become strings."""
    try:
        return msgspec.json.decode(text, type=type)
    except msgspec.DecodeError:
        quoted = _STRING_OR_NAN.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], text, _MAX_STRINGS)
        return msgspec.json.decode(quoted, type=type)
