"""`file:read` of PDFs, Office files, notebooks and mail, whose text is paged as a file's is."""

import hashlib
import re
import sys
from contextlib import suppress
from itertools import islice

import anyio
from cachetools import LRUCache

from sandbox.content.documents import HEAD_BYTES, Document, Options, format_of, read_document
from sandbox.content.images import ENVELOPE_BYTES, fit_image
from sandbox.server.backends import Box, Emit, Image, ToolError
from sandbox.server.backends.resources.files.in_box.read import Position, page_length

MAX_FILE_BYTES = 64 * 2**20
_KEPT_BYTES = 128 * 2**20  # for all sessions together
_PICTURES_IN_A_PAGE = 6
_PICTURE = re.compile(r"^\[Picture ([1-9]\d{0,8})\]$", re.MULTILINE)
_SKIPPED_CHARS = 2**16  # at a time, on the way to a line


class Documents:
    """Each session's latest document, so that reading on doesn't convert it again."""

    def __init__(self) -> None:
        self._kept = LRUCache[str, tuple[bytes, Document]](_KEPT_BYTES, getsizeof=_size)

    async def read(self, session: str, box: Box, path: str) -> Document:
        data = await box.read_file(path, max_bytes=MAX_FILE_BYTES)
        digest = (await anyio.to_thread.run_sync(hashlib.sha256, data)).digest()
        if (kept := self._kept.get(session)) and kept[0] == digest:
            return kept[1]
        try:
            format = format_of(data[:HEAD_BYTES], path)
            document = await read_document(data, format, Options(pictures=True))
        except ToolError as error:
            advice = "" if b"\0" in data[:HEAD_BYTES] else " To see its source, pass `encoding`."
            raise type(error)(f"{path}: {error}{advice}") from None
        with suppress(ValueError):  # it is too large to keep
            self._kept[session] = digest, document
        return document

    def forget(self, session: str) -> None:
        self._kept.pop(session, None)


def _size(kept: tuple[bytes, Document]) -> int:
    return sum(map(sys.getsizeof, (kept[1].text, *kept[1].pictures, *kept[1].warnings)))


def page_of(
    document: Document, line: int, column: int, limit: int, max_chars: int
) -> tuple[str, Position | None]:
    """Up to `limit` lines from a line and a column, and where any more text begins."""
    text = document.text
    start = _start_of(text, line)
    if text.count("\n", start, start + column - 1) or start + column - 1 > len(text):
        raise ToolError(f"Line {line} has no column {column}.")
    start += column - 1
    page = text[start : start + max_chars + 1]
    page = page[: page_length(page, limit, max_chars)]
    if excess := next(islice(_PICTURE.finditer(page), _PICTURES_IN_A_PAGE, None), None):
        page = page[: excess.start()]
    if start + len(page) == len(text):
        return page, None
    whole = page.count("\n")
    return page, Position(line + whole, 1 if whole else column + len(page))


def _start_of(text: str, line: int) -> int:
    ahead = line - 1
    for start in range(0, len(text) + 1, _SKIPPED_CHARS):
        block = text[start : start + _SKIPPED_CHARS]
        if (breaks := block.count("\n")) >= ahead:
            return start + len(block) - len(block.split("\n", ahead)[-1])
        ahead -= breaks
    raise ToolError(f"The document's text ends before line {line}, at line {line - ahead}.")


def note_on(document: Document) -> str:
    warnings = "".join(f" Warning: {warning:.300}" for warning in document.warnings[:5])
    return f"This is the document's text, not the file's own bytes.{warnings}"


async def pictures_in(page: str, document: Document, emit: Emit) -> list[Image]:
    """The pictures that a page mentions, which share what its text leaves of a frame."""
    numbers = [int(n) for n in _PICTURE.findall(page) if int(n) <= len(document.pictures)]
    room = emit.max_frame - ENVELOPE_BYTES - 6 * len(page)  # JSON may escape every character
    images = []
    for number in numbers:
        with suppress(ToolError):  # a damaged picture shouldn't hide the cells
            frame = ENVELOPE_BYTES + room // len(numbers)
            images.append(await fit_image(document.pictures[number - 1], frame, emit.for_model))
    return images
