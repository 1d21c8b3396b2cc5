"""What callers send and get back, and what the gateway asks of the engine."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sandbox.owner import Owner
from sandbox.server.backends.resources.rag.settings import RagSettings

Mode = Literal["hybrid", "vector", "keyword"]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=64)]
Where = dict[str, Any]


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
    """Part of a document. `offset` counts characters from its start; `page` is a PDF's."""

    id: str
    text: str
    score: float
    metadata: dict[str, Any]
    offset: int
    page: int | None = None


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


class Target(Struct):
    """A collection's name, and the owner and session that use it. The operator has no session."""

    collection: str
    owner: Owner
    session: str | None = None


class Open(Struct, tag=True):
    settings: RagSettings


class Index(Struct, tag=True):
    """Store documents, and files whose contents are the request's attachments."""

    target: Target
    documents: list[Document]
    paths: list[str]
    metadata: dict[str, Any]
    replace: bool  # whether files may take the place of other sessions' files


class Settle(Struct, tag=True):
    """A load is over: if it was large, bring the indexes up to date before answering."""

    target: Target


class Search(Struct, tag=True):
    target: Target
    queries: list[str]
    top_k: int
    mode: Mode
    where: Where | None
    per_document: int | None
    rerank: bool | None


class Get(Struct, tag=True):
    target: Target
    id: str
    offset: int
    limit: int


class Delete(Struct, tag=True):
    target: Target
    ids: list[str] | None
    where: Where | None


class Files(Struct, tag=True):
    """List the paths of the files that documents came from."""

    target: Target


class Drop(Struct, tag=True):
    target: Target


class Describe(Struct, tag=True):
    owner: Owner
    session: str


class Cancel(Struct, tag=True):
    """Stop the request that had the same id."""


Request = Open | Index | Settle | Search | Get | Delete | Files | Drop | Describe | Cancel
