"""What every format's reader is given and returns, and the pieces that they build it from."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.errors import OverLimit

PAGE_BREAK = "\f"
#: In a `Sheet`'s cell, what comes between a number and the text that its format makes of it.
SHOWN_AS = "\x1f"
MAX_DOCUMENT_BYTES = 100 * 2**20
MAX_TEXT_CHARS = 50_000_000
MAX_HEADING_CHARS = 200
MAX_ITEMS = 1_000_000  # headings, sheets or pictures
MAX_WARNINGS = 100

Unit = Literal["page", "slide", "cell"]


class Options(Struct, frozen=True):
    """How to read a document.

    Attributes:
        url: Where it came from, which makes a page's links absolute.
        charset: The charset in its Content-Type header.
        for_search: Give its structure as data, and leave out what only leads elsewhere.
        pictures: Also return the pictures that the text mentions.
    """

    url: str | None = None
    charset: str | None = None
    for_search: bool = False
    pictures: bool = False


class Heading(Struct, frozen=True, array_like=True, gc=False):
    """The start of a section. One with no text only ends those of its level and below."""

    offset: int
    level: int
    text: Annotated[str, Meta(max_length=MAX_HEADING_CHARS)]
    anchor: Annotated[str, Meta(max_length=MAX_HEADING_CHARS)] | None = None


class Sheet(Struct, frozen=True):
    """A spreadsheet's sheet as CSV, with one line for each of its rows from the first."""

    name: Annotated[str, Meta(max_length=MAX_HEADING_CHARS)]
    csv: str


class Document(Struct, frozen=True):
    """A document's text, and its title if it has one.

    Attributes:
        warnings: What could not be read, and why.
        pictures: Image files. The first belongs where the text says `[Picture 1]`.
        unit: For search, what lies between the text's `PAGE_BREAK`s.
        headings: For search, its headings, unless they are those of the text as Markdown.
        sheets: For search, a spreadsheet's content. It then has no text.
    """

    title: str
    text: str
    warnings: Annotated[tuple[str, ...], Meta(max_length=MAX_WARNINGS)] = ()
    pictures: Annotated[tuple[bytes, ...], Meta(max_length=MAX_ITEMS)] = ()
    unit: Unit | None = None
    headings: Annotated[tuple[Heading, ...], Meta(max_length=MAX_ITEMS)] | None = None
    sheets: Annotated[tuple[Sheet, ...], Meta(max_length=MAX_ITEMS)] = ()

    def __post_init__(self) -> None:
        """Check it: in the worker, and again as the gateway decodes the worker's reply."""
        texts = self.text, self.title, *self.warnings, *(sheet.csv for sheet in self.sheets)
        if sum(map(len, texts)) > MAX_TEXT_CHARS:
            raise OverLimit(
                f"The document's text is over the limit of {MAX_TEXT_CHARS:,} characters."
            )
        offsets = 0, *(heading.offset for heading in self.headings or ()), len(self.text)
        if any(first > second for first, second in pairwise(offsets)):
            raise ValueError("the headings are out of order")


def join_parts(parts: Iterable[str], unit: Unit, options: Options) -> str:
    """Pages, slides or cells as one text: between breaks for search, or else under labels."""
    parts = (part.replace(PAGE_BREAK, "\n") for part in parts)
    if options.for_search:
        return PAGE_BREAK.join(parts)
    numbered = enumerate(parts, 1)
    return "\n\n".join(f"[{unit.title()} {number}]\n\n{part}" for number, part in numbered if part)


def one_line(text: str) -> str:
    return " ".join(text.split())
