"""The types of the rag tools' parameters and results."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Mode = Literal["hybrid", "vector", "keyword"]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=64)]
Where = dict[str, Any]


def is_url(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


class Document(Struct, forbid_unknown_fields=True):
    """A text to index. Indexing an id again replaces that document."""

    id: Annotated[str, Meta(min_length=1, max_length=4096)]
    text: str
    metadata: dict[str, Any] | None = None


class Skipped(Struct):
    """A file or document that was left out, and why."""

    path: str
    reason: str


class Indexed(Struct):
    """What was stored. `replaced` counts those of `documents` whose id was already there."""

    documents: int = 0
    chunks: int = 0
    replaced: int = 0
    skipped: list[Skipped] = []
    warnings: list[str] = []
    truncated: bool = False


class Passage(Struct, omit_defaults=True):
    """Part of a document, and where it is. `offset` counts characters from the document's start.

    `headings` are those above it, `lines` its first and last in a text file, and `anchor` the
    fragment that leads to it in a web page. `page` is a PDF's and `cell` a notebook's. `row` is a
    record's row in its `sheet`, or its line in its file. All but `offset` count from 1.
    """

    id: str
    text: str
    score: float
    metadata: dict[str, Any]
    offset: int
    headings: tuple[str, ...] = ()
    lines: tuple[int, int] | None = None
    anchor: str | None = None
    page: int | None = None
    slide: int | None = None
    cell: int | None = None
    sheet: str | None = None
    row: int | None = None


class Found(Struct):
    """Passages, best first. `truncated` says that the last were dropped to fit the frame."""

    results: list[Passage]
    truncated: bool = False


class Stored(Struct):
    """Part of a document `length` characters long. `next_offset` is null at its end."""

    id: str
    text: str
    metadata: dict[str, Any]
    length: int
    next_offset: int | None


class Deleted(Struct, omit_defaults=True):
    """How many documents went. `missing` has those of `ids` that named nothing."""

    deleted: int
    missing: list[str] = []
    truncated: bool = False


class CollectionInfo(Struct):
    """A collection. Other owners see it if it is `shared`. `problem` says what limits its use."""

    name: str
    read_only: bool
    shared: bool
    documents: int = 0
    chunks: int = 0
    embedder: str | None = None
    format: int | None = None
    problem: str | None = None
