"""Which format a file has: by its first bytes, else by its media type or its name."""

import posixpath
import re
from typing import Literal

from schemas.errors import ToolError

#: Each is the module of this package that reads it.
Format = Literal["pdf", "office", "html", "notebook", "mail", "plain"]

HEAD_BYTES = 8192
ZIP, OLE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"

_BY_SUFFIX: dict[str, Format] = {
    ".pdf": "pdf",
    ".ipynb": "notebook",
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    **dict.fromkeys([".eml", ".mbox", ".mht", ".mhtml"], "mail"),
}
_BY_MEDIA_TYPE: dict[str, Format] = {
    "application/x-ipynb+json": "notebook",
    **dict.fromkeys(["text/html", "application/xhtml+xml"], "html"),
    **dict.fromkeys(["message/rfc822", "application/mbox"], "mail"),
}
# Web applications export pages and mail archives under these names, which Office then opens.
_OFFICE_SUFFIXES = (".doc", ".xls")
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|table)", re.IGNORECASE)
# A note may begin "Received: 3 boxes", so a sender must follow among the headers.
_MAIL = re.compile(
    rb"(From \S+ .*\n)?(Return-Path|Received|Delivered-To|MIME-Version): .*\n"
    rb"(([\w-]+:|[ \t]).*\n)*?(From: .*@|Content-Type: \w+/|.*\Z(?<=[\s\S]{%d}))" % HEAD_BYTES
)
_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")
_UNREADABLE = {
    "a picture": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*",
    "sound or video": rb"ID3[\2-\4]|OggS\0|fLaC\0|RIFF.{4}(WAVE|AVI )|\0...ftyp|\x1aE\xdf\xa3",
    "an archive": rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\(\xb5/\xfd|.{257}ustar[\0 ]",
    "a program": rb"\x7fELF|MZ\x90\0|\xca\xfe\xba\xbe|\xcf\xfa\xed\xfe|\0asm",
    "an SQLite database": rb"SQLite format 3\0",
    "a Parquet file": rb"PAR1\x15",
}
# These are text, but no text that anyone would search for.
_MARKUP = {
    "PostScript": rb"%!PS",
    "an SVG picture": rb"(<\?xml[^>]*>\s*)?(<![^>]*>\s*){0,9}<svg\s",
    "a flat OpenDocument file": rb"<\?xml[^>]*>\s*<office:document\s",
}


def format_of(head: bytes, name: str, media_type: str = "", *, for_search: bool = False) -> Format:
    """The format of a file that begins with `head`. Raises ToolError if it can't be read.

    Args:
        name: Its path, or that of its URL.
        media_type: What a server said that it is. Servers mislabel, and may label nothing.
    """
    suffix = suffix_of(name)
    if head.startswith(b"%PDF-") or (media_type == "application/pdf" and b"%PDF-" in head[:1024]):
        return "pdf"
    if head.startswith((ZIP, OLE, b"{\\rtf")):
        return "office"
    for kind, signature in (_UNREADABLE | _MARKUP if for_search else _UNREADABLE).items():
        if re.match(signature, head, re.DOTALL):
            raise unreadable(f"{kind}, {media_type:.100}" if media_type else kind)
    declared_text = media_type.startswith("text/")
    if format := _BY_MEDIA_TYPE.get(media_type):
        return format
    if (format := _BY_SUFFIX.get(suffix)) and not (declared_text and format in ("html", "pdf")):
        return format
    if (
        _HTML.match(head)
        and (suffix in ("", *_OFFICE_SUFFIXES) or media_type)
        and not declared_text
    ):
        return "html"
    if _MAIL.match(head):
        return "mail"
    if b"\0" in head and not (declared_text or head.startswith(_BYTE_ORDER_MARKS)):
        raise unreadable(f"{media_type:.100}" or "binary data, or UTF-16 without a byte order mark")
    return "plain"


def suffix_of(name: str) -> str:
    """A name's suffix in lower case, or the one before a `.gz`."""
    return posixpath.splitext(name.lower().removesuffix(".gz"))[1]


def unreadable(kind: str) -> ToolError:
    return ToolError(f"The file is not text or a document that can be read: it is {kind}.")
