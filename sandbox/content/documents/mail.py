"""Mail, as one message or a mailbox: headers, the body, and the text of attachments."""

import re
from collections.abc import Iterable
from email import message_from_bytes
from email.policy import Compat32
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from sandbox.content.documents import outline
from sandbox.content.documents.document import (
    MAX_HEADING_CHARS,
    MAX_WARNINGS,
    Document,
    Heading,
    Options,
    one_line,
)
from sandbox.content.documents.formats import HEAD_BYTES, Format, format_of, suffix_of
from sandbox.content.documents.plain import decode
from sandbox.content.documents.reader import reader_of
from schemas.errors import ToolError

if TYPE_CHECKING:
    from email.message import Message

_HEADERS = ("From", "To", "Cc", "Date")
_MAILBOX_SEPARATOR = re.compile(rb"^From \S+ .*\d\d:\d\d.*\n", re.MULTILINE)
_MAX_DEPTH = 20  # of parts within parts


def preload() -> None:
    for format in set(get_args(Format)) - {"mail"}:  # for attachments
        reader_of(format).preload()
    read(b"Subject: =?utf-8?q?a?=\nContent-Type: text/plain; name*=utf-8''a\n\nText", Options())


def read(data: bytes, options: Options) -> Document:
    messages = _messages(data)
    reader = _Reader(options.for_search)
    for message in messages:
        reader.message(message, 1, 0)
    return Document(
        _header(messages[0], "Subject") if len(messages) == 1 else "",
        "\n\n".join(reader.blocks),
        tuple(reader.warnings[:MAX_WARNINGS]),
        headings=tuple(reader.headings) if options.for_search else None,
    )


class _Policy(Compat32):
    """The parser's quick policy, for which a header may also hold bytes beyond ASCII."""

    def header_source_parse(self, sourcelines: list[str]) -> tuple[str, str]:
        name, value = super().header_source_parse(sourcelines)
        raw = value.encode("ascii", "surrogateescape")
        return name, value if value.isascii() else decode(raw, None)


def _parse(source: bytes) -> "Message":
    return message_from_bytes(source, policy=_Policy())


def _messages(data: bytes) -> list["Message"]:
    if data.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):  # as an editor saved it
        data = decode(data, None).encode()
    sources = _MAILBOX_SEPARATOR.split(data) if data.startswith(b"From ") else [data]
    messages = [_parse(source.lstrip()) for source in sources if source.strip()]
    if not all(message.keys() for message in messages):
        raise ToolError("The file is not mail: it doesn't begin with headers.")
    return messages


class _Reader:
    """Turns messages into blocks of text, and notes the attachments that it can't read."""

    def __init__(self, for_search: bool) -> None:
        self._for_search = for_search
        self._offset = 0  # of the next block
        self.blocks: list[str] = []
        self.headings: list[Heading] = []
        self.warnings: list[str] = []

    def message(self, message: "Message", level: int, depth: int) -> None:
        self._add_heading(_header(message, "Subject") or "(no subject)", level)
        self._add(_header_lines(message, _HEADERS))
        self._part(message, level, depth)

    def _add(self, text: str, headings: Iterable[Heading] = ()) -> None:
        if text:
            self.headings += [replace(each, offset=self._offset + each.offset) for each in headings]
            self.blocks.append(text)
            self._offset += len(text) + 2

    def _add_heading(self, text: str, level: int) -> None:
        self._add(f"{'#' * min(level, 6)} {text}", [Heading(0, level, text[:MAX_HEADING_CHARS])])

    def _part(self, part: "Message", level: int, depth: int) -> None:
        kind = part.get_content_type()
        if depth > _MAX_DEPTH:
            raise ToolError(f"The mail's parts are nested over {_MAX_DEPTH} deep.")
        if not part.is_multipart():
            self._leaf(part, level, depth)
            return
        children: list[Message] = part.get_payload()  # type: ignore[assignment]
        if kind in ("message/rfc822", "message/global"):
            forwarded = children[0]
            if not forwarded.keys() and (encoding := part["Content-Transfer-Encoding"]):
                forwarded["Content-Transfer-Encoding"] = encoding  # the parser left it encoded
                forwarded = _parse(_content(forwarded))
            self.message(forwarded, level + 1, depth + 1)
        elif kind == "multipart/alternative":
            # The last is the richest. The plain one may be no more than "view this in a browser".
            before = self._offset
            for child in reversed(children):
                if self._offset == before and child.get_content_type() != "text/calendar":
                    self._part(child, level, depth + 1)
        else:
            if kind == "multipart/related":  # the rest are for the first to show
                children = children[:1] + [c for c in children[1:] if not _is_decoration(c)]
            for child in children:
                if kind.startswith("message/"):  # a report, such as why a mail bounced
                    self._add(_header_lines(child, dict.fromkeys(child.keys())))
                self._part(child, level, depth + 1)

    def _leaf(self, part: "Message", level: int, depth: int) -> None:
        kind, name = part.get_content_type(), _decoded(part.get_filename(""))
        if kind.endswith("-signature"):
            return
        if name or not kind.startswith("text/"):
            level += 1
            self._add_heading(f"Attachment: {name or kind}", level)
        data, charset = _content(part), part.get_content_charset()
        about = f"the attachment {name or kind:.200}"
        try:
            if kind.endswith(("-encrypted", "pkcs7-mime")):
                raise ToolError("It is encrypted.")
            format = format_of(data[:HEAD_BYTES], name, kind, for_search=self._for_search)
            if format == "mail":
                for message in _messages(data):
                    self.message(message, level + 1, depth + 1)
                return
            # Read as for a person, since a mail has no pages or sheets of its own to cite.
            for_search = self._for_search and format == "html"
            # Mailers say "us-ascii" when they don't know.
            options = Options(None, None if charset == "us-ascii" else charset, for_search)
            document = reader_of(format).read(data, options)
        except ToolError as error:
            self.warnings.append(f"{about} was not read. {error}")
            return
        self.warnings += [f"{about}: {warning}" for warning in document.warnings]
        text = document.text.strip()
        if kind.startswith("text/") and not name and (doubt := _doubt(data, options.charset, text)):
            self.warnings.append(doubt)
        # Text that follows an attachment is the message's again.
        resumed = [Heading(0, level + 1, "")] if self.headings[-1].level > level else []
        if format in ("plain", "pdf") and suffix_of(name) not in outline.MARKDOWN_SUFFIXES:
            self._add(text, resumed)  # here a "#" begins no heading
        else:
            text = _demoted(text, level)
            own = [replace(h, level=max(h.level, level + 1)) for h in outline.of_markdown(text)]
            self._add(text, [*resumed, *own])


def _content(part: "Message") -> bytes:
    data = part.get_payload(decode=True)
    return data if isinstance(data, bytes) else b""


def _doubt(data: bytes, charset: str | None, text: str) -> str | None:
    """Why some characters of a body may be wrong."""
    if data.decode(errors="ignore").encode() == data:
        return None
    if charset is None:
        return "a message names no charset and isn't UTF-8, so its letters beyond ASCII are a guess"
    if "\ufffd" in text:
        return f"a message is not all {charset:.40} as it says, so some characters are \ufffd"
    return None


def _is_decoration(part: "Message") -> bool:
    """Whether it is a picture, font, style or script that a page shows or uses."""
    is_asset = re.match(r"image/|font/|.*(css|script|woff)", part.get_content_type())
    return bool(is_asset) and part.get_content_disposition() != "attachment"


def _header_lines(message: "Message", names: Iterable[str]) -> str:
    return "\n".join(f"{name}: {_header(message, name)}" for name in names if name in message)


def _demoted(text: str, level: int) -> str:
    """Markdown whose headings rank below one of that level."""
    pieces, done = [], 0
    for heading in outline.of_markdown(text):
        if text.startswith("#", heading.offset):
            pieces += [text[done : heading.offset], "#" * min(level, 6 - heading.level)]
            done = heading.offset
    return "".join([*pieces, text[done:]])


def _header(message: "Message", name: str) -> str:
    values = (value for key, value in message.raw_items() if key.lower() == name.lower())
    return ", ".join(map(_decoded, values))


def _decoded(value: str) -> str:
    """A header's text. As unstructured text it parses quickly, and no bad address is an error."""
    if "=?" not in value:
        return one_line(value)
    from email.policy import default

    return one_line(default.header_fetch_parse("Subject", value))
