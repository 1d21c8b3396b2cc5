"""Reading a text file a page at a time."""

from __future__ import annotations

import itertools
import time

from sandbox.in_box import Channel, Record, ToolError, files, loop

from .text_file import TextFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .text_file import BlockStart

IMPORT_AHEAD = True

#: A smaller file is soon read from its start. So are those of /proc, whose dates tell nothing.
_BOOKMARKED_FROM_BYTES = 128 * 1024
#: The kernel's clock is coarse: a file changed so lately could change again and keep its date.
#: Some filesystems keep only whole seconds, and FAT only even ones.
_SETTLED_SECONDS, _SETTLED_WHOLE_SECONDS = 0.05, 2.05
_MAX_BOOKMARKS = 32
_LONGEST_PAUSE = 1
_BLOCKS_AT_A_TIME = 16
_START = (1, 1, None)
#: Documents that are text, but not for reading as they are.
_DOCUMENT_SUFFIXES = (".ipynb", ".eml", ".mbox", ".mht", ".mhtml")

#: For each version of a file, the line, column and start of the block where its last page began.
_bookmarks: dict[object, tuple[int, int, BlockStart | None]] = {}
_last_read = 0.0


class Position(Record):
    offset: int
    column: int


class Content(Record):
    """A page of a file. Of an image, a document or another binary file there is no text."""

    path: str
    size: int
    encoding: str
    is_image: bool = False
    is_document: bool = False
    text: str | None = None
    next: Position | None = None
    cr_ends_lines: bool = False


async def read(
    channel: Channel,
    path: str,
    encoding: str | None,
    offset: int,
    column: int,
    limit: int,
    max_chars: int,
) -> Content:
    """Return up to `limit` lines from line `offset` and its `column`, both counted from 1."""
    _drop_stale_bookmarks(channel)
    path = files.resolve(path)
    with TextFile(path, encoding) as file:
        if not encoding and (file.is_document or path.lower().endswith(_DOCUMENT_SUFFIXES)):
            return Content(path, file.size, file.encoding, is_document=True)
        if file.is_image or file.is_binary:
            return Content(path, file.size, file.encoding, file.is_image)
        text, lined, breaks = "", "", 0
        for block in await _blocks_from(file, path, offset, column):
            with_lf = file.with_lf(block)
            text, lined, breaks = text + block, lined + with_lf, breaks + with_lf.count("\n")
            if len(text) > max_chars or breaks > limit:
                break
    length = page_length(lined, limit, max_chars)
    following = None
    if length < len(text):
        whole = lined.count("\n", 0, length)
        following = Position(offset + whole, 1 if whole else column + length)
    return Content(
        path,
        file.size,
        file.encoding,
        text=text[:length],
        next=following,
        cr_ends_lines=file.ends_lines_with_cr,
    )


async def _blocks_from(file: TextFile, path: str, line: int, column: int) -> Iterator[str]:
    """Go to a line and column: from the last page's start if that is on the way."""
    version = _version(file)
    bookmark = _bookmarks.get(version, _START)
    at_line, at_column, start = bookmark if bookmark[:2] <= (line, column) else _START
    blocks = file.blocks(start)
    for count, block in enumerate(blocks, 1):
        if count % _BLOCKS_AT_A_TIME == 0:
            await loop.wait(timeout=0)  # the way is long: let others run
        bookmark = (at_line, at_column, file.block_start)
        rest = file.with_lf(block)
        if at_line < line:
            breaks = min(rest.count("\n"), line - at_line)
            if breaks:
                at_line, at_column = at_line + breaks, 1
                rest = rest.split("\n", breaks)[-1] if at_line == line else rest.rpartition("\n")[2]
        if at_line == line:
            ahead = column - at_column
            if "\n" in rest[:ahead]:
                raise ToolError(f"Line {line} has no column {column}.")
            if ahead <= len(rest):
                _remember(version, bookmark)
                return itertools.chain([block[len(block) - len(rest) + ahead :]], blocks)
        at_column += len(rest)
    if at_line < line:
        raise ToolError(f"{path} ends before line {line}, at line {at_line - (at_column == 1)}.")
    return blocks


def _drop_stale_bookmarks(channel: Channel) -> None:
    """Keep bookmarks only while reads follow each other, with no pause and no other call between.

    A write through mmap may not change a file's times, so `_version` alone can't be trusted longer.
    """
    global _last_read
    then, _last_read = _last_read, time.monotonic()
    if channel.previous_function is not read or _last_read - then > _LONGEST_PAUSE:
        _bookmarks.clear()


def _version(file: TextFile) -> object:
    """What tells this content from any other, or None if nothing surely does."""
    status = file.status
    settled = _SETTLED_SECONDS if status.st_ctime_ns % 10**9 else _SETTLED_WHOLE_SECONDS
    if file.size < _BOOKMARKED_FROM_BYTES or abs(time.time() - status.st_ctime) < settled:
        return None
    return status.st_dev, status.st_ino, status.st_ctime_ns, file.size, file.encoding


def _remember(version: object, bookmark: tuple[int, int, BlockStart | None]) -> None:
    if version:
        _bookmarks[version] = bookmark
        if len(_bookmarks) > _MAX_BOOKMARKS:
            del _bookmarks[next(iter(_bookmarks))]


def page_length(text: str, limit: int, max_chars: int) -> int:
    """How much of a text fits a page: whole lines, unless the first alone is too long."""
    page = text[:max_chars]
    *whole, rest = page.split("\n", limit)
    if len(whole) == limit or (whole and len(text) > max_chars):
        return len(page) - len(rest)
    return len(page)
