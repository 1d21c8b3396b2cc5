"""Mail, as one message or a mailbox: headers, the body, and the text of attachments."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, get_args

from sandbox.content.documents import outline
from sandbox.content.documents.document import MAX_WARNINGS, Document, Options, one_line
from sandbox.content.documents.formats import HEAD_BYTES, Format, format_of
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
    from email import message_from_bytes

    from sandbox.content.documents.plain import decode

    if data.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):  # as an editor saved it
        data = decode(data, None).encode()
    sources = _MAILBOX_SEPARATOR.split(data) if data.startswith(b"From ") else [data]
    messages = [message_from_bytes(source.lstrip()) for source in sources if source.strip()]
    if not all(message.keys() for message in messages):
        raise ToolError("The file is not mail: it doesn't begin with headers.")
    reader = _Reader(options)
    text = "\n\n".join(block for each in messages for block in reader.message(each, 1, 0) if block)
    title = _header(messages[0], "Subject") if len(messages) == 1 else ""
    return Document(title, text, tuple(reader.warnings[:MAX_WARNINGS]))


class _Reader:
    """Turns messages into blocks of Markdown, and notes the attachments that it can't read."""

    def __init__(self, options: Options) -> None:
        self._for_search = options.for_search
        self.warnings: list[str] = []

    def message(self, message: "Message", level: int, depth: int) -> Iterator[str]:
        yield f"{'#' * min(level, 6)} {_header(message, 'Subject') or '(no subject)'}"
        yield "\n".join(f"{name}: {_header(message, name)}" for name in _HEADERS if name in message)
        yield from self._part(message, level, depth)

    def _part(self, part: "Message", level: int, depth: int) -> Iterator[str]:
        kind = part.get_content_type()
        if depth > _MAX_DEPTH:
            raise ToolError(f"The mail's parts are nested over {_MAX_DEPTH} deep.")
        if not part.is_multipart():
            yield from self._leaf(part, level)
            return
        children: list[Message] = part.get_payload()  # type: ignore[assignment]
        if kind == "message/rfc822":
            yield from self.message(children[0], level + 1, depth + 1)
        elif kind == "multipart/alternative":
            # The last is the richest. The plain one may be no more than "view this in a browser".
            forms = [child for child in children if child.get_content_type() != "text/calendar"]
            for child in forms[-1:]:
                yield from self._part(child, level, depth + 1)
        else:
            if kind == "multipart/related":  # the rest are pictures and styles for the first
                children = children[:1] + [
                    c for c in children[1:] if c.get_content_disposition() == "attachment"
                ]
            for child in children:
                yield from self._part(child, level, depth + 1)

    def _leaf(self, part: "Message", level: int) -> Iterator[str]:
        kind, name = part.get_content_type(), _decoded(part.get_filename(""))
        if kind.endswith("-signature"):
            return
        if name or not kind.startswith("text/"):
            level += 1
            yield f"{'#' * min(level, 6)} Attachment: {name or kind}"
        data = part.get_payload(decode=True)
        assert isinstance(data, bytes)
        try:
            if kind.endswith(("-encrypted", "pkcs7-mime")):
                raise ToolError("It is encrypted.")
            format = format_of(data[:HEAD_BYTES], name, kind, for_search=self._for_search)
            # Read as for a person, since a mail has no pages or sheets of its own to cite.
            options = Options(
                None, part.get_content_charset(), self._for_search and format == "html"
            )
            document = reader_of(format).read(data, options)
        except ToolError as error:
            self.warnings.append(f"the attachment {name or kind:.200} was not read. {error}")
        else:
            yield _demoted(document.text.strip(), level)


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
    if "=?" not in value and value.isascii():
        return one_line(value)
    from email.policy import default

    return one_line(default.header_fetch_parse("Subject", value))
