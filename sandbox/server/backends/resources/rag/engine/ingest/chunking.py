"""Cuts a document into chunks: at its pages and headings, then at paragraphs or sentences."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from msgspec.structs import replace
from semantic_text_splitter import TextSplitter

from sandbox.content.documents.document import PAGE_BREAK, Heading, Unit
from sandbox.content.documents.outline import scan

from ..storage.layout import Chunk, Place
from .search_text import context_of, search_text

_MAX_DEPTH = 6  # of the headings that a chunk records
_HEADING_LINES = re.compile(r"\s*+[^\n]*+(\n[=~^-]{3,})?+\s*+")
_TABLE_HEADER = re.compile(r"^(\|.*)\n\|[ :|-]{3,}$", re.MULTILINE)


@dataclass
class Structure:
    """What is known of a text besides its characters.

    Attributes:
        names: What the whole text is found by, such as its file's name and its title.
        unit: What lies between its page breaks, if they are to be cited.
        place: Where it starts. Lines are counted if this has a `line`.
    """

    names: Sequence[str] = ()
    headings: Sequence[Heading] = ()
    unit: Unit | None = None
    place: Place = Place()  # noqa: RUF009 - it is frozen


def chunks_of(
    text: str, structure: Structure, size: int, checkpoint: Callable[[], None]
) -> list[Chunk]:
    """The chunks of a text, as for `split`. None crosses a heading, a page, a slide or a cell."""
    chunks: list[Chunk] = []
    tables = {found.start(): found[1] for found in scan(_TABLE_HEADER, text)}
    table_starts = list(tables)
    line, counted = structure.place.line, 0
    for start, stop, part, above in _sections(text, structure):
        section = text[start:stop]
        if above and above[-1].offset == start and (title := _HEADING_LINES.match(section)):
            # Made one with the first sentence, the heading can't become a chunk by itself.
            section = title[0].replace("\n", " ") + section[title.end() :]
        place = structure.place
        if above or structure.unit:
            place = replace(
                place,
                headings=tuple(heading.text for heading in above[-_MAX_DEPTH:]),
                anchor=next((each.anchor for each in reversed(above) if each.anchor), None),
                slide=part if structure.unit == "slide" else None,
                cell=part if structure.unit == "cell" else None,
            )
        context = context_of([*structure.names, *place.headings])
        page = part if structure.unit == "page" else None
        for index, (first, last) in enumerate(split(section, size, checkpoint)):
            # A section's first chunk takes in any blank ones before it.
            begin = start + first if index else chunks[-1].stop if chunks else 0
            words = text[begin : start + last].lstrip()
            at = start + last - len(words)
            if words.startswith("|") and at not in tables and (n := bisect_right(table_starts, at)):
                words = f"{tables[table_starts[n - 1]]}\n{words}"  # its columns' names
            if line:
                line, counted = line + text.count("\n", counted, begin), begin
                place = replace(place, line=line)
            searched = search_text(context, words, typeset=structure.unit == "page")
            chunks.append(Chunk(begin, start + last, searched, page, place))
    if chunks:
        chunks[-1].stop = len(text)
    return chunks


def _sections(text: str, structure: Structure) -> Iterator[tuple[int, int, int, list[Heading]]]:
    """Each section's start and end, the number of its page, and the headings above it."""
    # A text that is little but headings would make a chunk of every line.
    too_many = len(structure.headings) > 1_000 + len(text) // 100
    headings = {} if too_many else {heading.offset: heading for heading in structure.headings}
    breaks = {found.end() for found in re.finditer(PAGE_BREAK, text)} if structure.unit else set()
    above: list[Heading] = []
    start, part = 0, 1
    for at, stop in pairwise(sorted({0, *headings, *breaks, len(text)})):
        if at in breaks:
            part += 1
            above = [] if structure.unit == "slide" else above
        if heading := headings.get(at):
            above = [each for each in above if each.level < heading.level]
            above += [replace(heading, offset=start)] if heading.text else []
        # A heading with nothing under it but a lower one goes with that one's text.
        following = None if stop in breaks else headings.get(stop)
        is_parent = heading and heading.text and following and following.level > heading.level
        if is_parent and _HEADING_LINES.fullmatch(text, at, stop):
            continue
        yield start, stop, part, above
        start = stop


def split(
    text: str, size: int, checkpoint: Callable[[], None] = lambda: None
) -> list[tuple[int, int]]:
    """(start, end) of each chunk: at most `size` bytes of UTF-8, blank margins aside.

    The chunks leave no gap, so that the text can be put together again from them. A blank
    text has none. `checkpoint` is called every few chunks, and may raise to stop the work.
    """
    if len(text) <= size and len(text.encode()) <= size:  # as most records are
        return [(0, len(text))] if text.strip() else []
    spans = list(_spans(text, size, checkpoint))
    if not spans:
        return []
    starts = [0] + [start for start, _ in spans[1:]]
    following = [*starts[1:], len(text)]
    return [
        (start, max(end, next_start))
        for start, (_, end), next_start in zip(starts, spans, following, strict=True)
    ]


def _spans(text: str, size: int, checkpoint: Callable[[], None]) -> Iterator[tuple[int, int]]:
    # The splitter's time grows faster than its input, so it is shown a few chunks at a time.
    window = 4 * size
    at = 0
    while at < len(text):
        checkpoint()
        found = _splitter(size).chunk_indices(text[at : at + window])
        spans = [(at + start, at + start + len(chunk)) for start, chunk in found]
        if not spans or at + window >= len(text):
            at += window
        elif spans[-1][0] > at:
            at, _ = spans.pop()  # the window may have cut the last one short
        else:
            _, at = spans[-1]
        # The splitter's idea of white space is a little narrower than Python's.
        yield from ((start, end) for start, end in spans if not text[start:end].isspace())


@cache
def _splitter(size: int) -> TextSplitter:
    return TextSplitter.from_callback(lambda text: len(text.encode()), size, overlap=size // 10)
