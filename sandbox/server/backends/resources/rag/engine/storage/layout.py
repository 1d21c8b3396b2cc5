"""The stored format: one LanceDB table a collection, one row a chunk.

Users keep collections for years. Any change to what is written here or in `metadata` needs a
new FORMAT, and the code must go on reading the old one.
"""

import uuid
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
import pyarrow as pa

from schemas.errors import ToolError

from ..models.embedder import Embedder
from ..models.onnx import Floats
from .metadata import Metadata

FORMAT = 1
_KEY = b"towline"


class _Versioned(msgspec.Struct):
    format: int


class Manifest(_Versioned):
    """What a collection records about itself. It is written in the commit that creates it."""

    uid: str  # tells it from an earlier collection of the same name
    embedder: str | None = None
    fingerprint: tuple[float, ...] = ()


@dataclass(slots=True)
class ChunkedDocument:
    """A document ready to be stored."""

    id: str
    source: str | None  # the file that it came from
    text: str
    metadata: Metadata
    spans: list[tuple[int, int, int | None]]  # start, end and page of each chunk
    digest: str | None = None  # the SHA-256 of that file
    writer: str | None = None  # the session that indexed it; the operator has none

    def chunks(self) -> list[str]:
        return [self.text[start:end] for start, end, _ in self.spans]


Documents = Collection[ChunkedDocument]


class Row(msgspec.Struct, gc=False):
    """What a search reads of a chunk."""

    id: str
    chunk: int
    start: int
    page: int | None
    text: str
    metadata: str


def schema(embedder: Embedder | None) -> pa.Schema:
    """The schema of a new collection, with its manifest."""
    # With a primary key, two processes that insert one id at once conflict, and one retries.
    primary = {"lance-schema:unenforced-primary-key": "true"}
    fields = [
        pa.field("key", pa.string(), nullable=False, metadata=primary),
        pa.field("id", pa.string()),
        pa.field("source", pa.string()),
        pa.field("digest", pa.string()),
        pa.field("writer", pa.string()),
        pa.field("chunk", pa.int32()),
        pa.field("start", pa.int64()),
        pa.field("stop", pa.int64()),
        pa.field("length", pa.int64()),
        pa.field("page", pa.int32()),
        pa.field("text", pa.string()),
        pa.field("metadata", pa.string()),
        pa.field("tags", pa.list_(pa.string())),
        pa.field("keys", pa.list_(pa.string())),
    ]
    manifest = Manifest(FORMAT, uuid.uuid4().hex)
    if embedder:
        fields.append(pa.field("vector", pa.list_(pa.float32(), len(embedder.fingerprint))))
        manifest.embedder = embedder.name
        manifest.fingerprint = tuple(round(number, 4) for number in embedder.fingerprint.tolist())
    return pa.schema(fields, metadata={_KEY: msgspec.json.encode(manifest)})


def read_manifest(name: str, stored: pa.Schema) -> Manifest:
    """A table's manifest. Raises ToolError if this release can't read the table."""
    written = (stored.metadata or {}).get(_KEY)
    if written is None:
        raise ToolError(f"{name!r} is a LanceDB table that Towline didn't make. Use another name.")
    version = msgspec.json.decode(written, type=_Versioned).format
    if version != FORMAT:
        raise ToolError(
            f"Collection {name!r} is stored in format {version}, and this release of Towline "
            f"reads format {FORMAT}. Upgrade Towline, or use another collection."
        )
    return msgspec.json.decode(written, type=Manifest)


def rows(stored: pa.Schema, documents: Documents, vectors: Floats | None) -> pa.Table:
    """The rows of `documents`. `vectors` has one for each of their chunks, in order."""
    records = [
        (
            f"{chunk}:{document.id}",
            document.id,
            document.source,
            document.digest,
            document.writer,
            chunk,
            start,
            stop,
            len(document.text),
            page,
            document.text[start:stop],
            document.metadata.json,
            document.metadata.tags,
            document.metadata.keys,
        )
        for document in documents
        for chunk, (start, stop, page) in enumerate(document.spans)
    ]
    columns = list(zip(*records, strict=True))
    if vectors is not None:
        columns.append(pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]))
    return pa.table(columns, schema=stored)


def read_rows(table: pa.Table) -> dict[int, Row]:
    columns = (table[name].to_pylist() for name in Row.__struct_fields__)
    return dict(zip(table["_rowid"].to_pylist(), map(Row, *columns), strict=True))


def join(chunks: list[tuple[int, str]]) -> str:
    """The text that consecutive chunks, given as (start, text), cover."""
    covered = chunks[0][0]
    parts = []
    for start, text in chunks:
        parts.append(text[covered - start :])
        covered += len(parts[-1])
    return "".join(parts)
