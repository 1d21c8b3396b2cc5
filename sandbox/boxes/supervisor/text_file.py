"""Files as text: what they are encoded in, and reading them a page at a time."""

from __future__ import annotations

import codecs
import os

from . import loop, storage, wire
from .channel import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_IMAGE_SIGNATURES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
#: How much of a file says whether it is text. Git looks as far.
_HEAD_BYTES = 8000


class TextFile:
    """An open file, whose encoding is its byte order mark's, else the one given, else UTF-8."""

    def __init__(self, path: str, encoding: str | None = None) -> None:
        if encoding:
            "".encode(encoding)  # LookupError, unless it is an encoding of text
        self.file = open(storage.open_regular(path), "rb", buffering=0)  # noqa: SIM115
        try:
            self._head = head = self.file.read(_HEAD_BYTES) or b""
        except OSError:
            self.file.close()
            raise
        self.size = os.fstat(self.file.fileno()).st_size
        self.mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        self.encoding = _MARKS.get(self.mark) or codecs.lookup(encoding or "utf-8").name
        self.is_image = head.startswith(_IMAGE_SIGNATURES) or head[:4] + head[8:12] == b"RIFFWEBP"
        self.is_binary = not (self.mark or encoding) and b"\0" in head

    def __enter__(self) -> TextFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def body(self) -> bytes:
        """All that follows the mark."""
        return self._head[len(self.mark) :] + self.file.read()

    def blocks(self) -> Iterator[str]:
        """The text, in pieces of bounded size. Bytes that make no character become U+FFFD."""
        decoder = codecs.getincrementaldecoder(self.encoding)("replace")
        yield decoder.decode(self._head[len(self.mark) :])
        while data := self.file.read(wire.CHUNK_BYTES):
            yield decoder.decode(data)
        yield decoder.decode(b"", True)


async def read(
    channel: Channel,
    path: str,
    encoding: str | None,
    offset: int,
    column: int,
    limit: int,
    max_chars: int,
) -> dict[str, object]:
    """Return up to `limit` lines from line `offset` and its `column`, both counted from 1."""
    path = storage.resolve(path)
    with TextFile(path, encoding) as file:
        facts = {"path": path, "size": file.size, "encoding": file.encoding}
        if file.is_image or file.is_binary:
            return {**facts, "kind": "image" if file.is_image else "binary"}
        text, lines, characters, last = "", offset - 1, column - 1, "\n"
        for index, block in enumerate(file.blocks()):
            if lines:
                last = block[-1:] or last
                breaks = block.count("\n")
                block = "" if breaks < lines else block.split("\n", lines)[-1]
                lines = max(lines - breaks, 0)
            if characters:
                if "\n" in block[:characters]:
                    raise ValueError(f"Line {offset} has no column {column}.")
                block, characters = block[characters:], max(characters - len(block), 0)
            text += block
            if len(text) > max_chars:
                break
            if index > 2:
                await loop.wait(timeout=0)  # the way to a far line is long: let others run
    if lines:
        count = offset - lines - (last == "\n")
        raise ValueError(f"{path} ends before line {offset}, at line {count}.")
    page = _first_page(text, limit, max_chars)
    following = None
    if len(page) < len(text):
        whole = page.count("\n")
        following = {"offset": offset + whole, "column": 1 if whole else column + len(page)}
    return {**facts, "kind": "text", "content": page, "next": following}


def _first_page(text: str, limit: int, max_chars: int) -> str:
    """Whole lines, unless the first alone is too long."""
    page = text[:max_chars]
    *whole, rest = page.split("\n", limit)
    if len(whole) == limit or (whole and len(text) > max_chars):
        return page[: len(page) - len(rest)]
    return page
