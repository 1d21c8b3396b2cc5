"""`file:read`: a page of a text file or of a document's text, or else an image."""

import io

from msgspec import UNSET, Struct, UnsetType

from sandbox.content.images import fit_image
from sandbox.server.backends import Box, Emit, Image, ToolError
from sandbox.server.backends.resources.files.documents import (
    Documents,
    note_on,
    page_of,
    pictures_in,
)
from sandbox.server.backends.resources.files.in_box import read

MAX_IMAGE_BYTES = 64 * 1024 * 1024


class Page(Struct):
    path: str
    size: int
    content: str
    #: The parameters that read on from here, unless this is the end.
    next: read.Position | None = None
    truncated: bool = False
    encoding: str | None = None
    note: str | None = None
    image: Image | None = None
    #: The pictures of a notebook that `content` mentions.
    images: list[Image] | UnsetType = UNSET


class Reader:
    """Reads pages of up to `max_chars` characters, for all sessions."""

    def __init__(self, max_chars: int) -> None:
        self.documents = Documents()
        self._max_chars = max_chars

    async def read(
        self,
        box: Box,
        emit: Emit,
        session: str,
        path: str,
        offset: int,
        column: int,
        limit: int,
        encoding: str | None,
        line_numbers: bool,
    ) -> Page:
        max_chars = self._max_chars
        if line_numbers:  # they get up to half of the page
            width = len(f"{offset + min(limit, max_chars)}: ")
            limit = min(limit, max_chars // 2 // width)
            max_chars -= limit * width
        found = await box.call(read.read, path, encoding, offset, column, limit, max_chars)
        page = Page(found.path, found.size, "")
        if found.is_image:
            data = await box.read_file(found.path, max_bytes=MAX_IMAGE_BYTES)
            page.image = await fit_image(data, emit.max_frame, emit.for_model)
        elif found.is_document:
            document = await self.documents.read(session, box, found.path)
            page.content, page.next = page_of(document, offset, column, limit, max_chars)
            page.note = note_on(document)
            page.images = await pictures_in(page.content, document, emit) or UNSET
        elif found.text is not None:
            page.content, page.next, page.encoding = found.text, found.next, found.encoding
            if "\ufffd" in found.text:
                page.note = (
                    f"\ufffd stands for bytes that are not {found.encoding}. If the file has "
                    "another encoding, such as cp1252, pass it as `encoding`."
                )
        else:
            raise ToolError(
                f"{found.path} is not text ({found.size} bytes). If it is, pass its `encoding`."
            )
        page.truncated = page.next is not None
        if line_numbers:
            page.content = _numbered(page.content, offset, found.cr_ends_lines)
        return page


def _numbered(text: str, first: int, cr_ends_lines: bool) -> str:
    lines = io.StringIO(text, newline="" if cr_ends_lines else "\n")
    return "".join(f"{number}: {line}" for number, line in enumerate(lines, first))
