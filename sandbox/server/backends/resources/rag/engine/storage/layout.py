"""The stored format: one LanceDB table a collection, one row a chunk.

Users keep collections for years. Any change to what is written here or in `metadata` needs a
new FORMAT, and the code must go on reading the old one.

Format 2 added the columns `searched` and `place`. A collection of format 1 is read as it is, and
gains them at its first write. LanceDB can't change its manifest, so the columns tell its format.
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

FORMAT = 2
#: The columns that format 1 lacks, and in SQL what its rows get for them.
ADDED_IN_FORMAT_2 = {"searched": "text", "place": "CAST(NULL AS STRING)"}
_KEY = b"towline"


class _Versioned(msgspec.Struct):
    format: int


class Manifest(_Versioned):
    """What a collection records about itself. It is written in the commit that creates it."""

    uid: str  # tells it from an earlier collection of the same name
    embedder: str | None = None
    fingerprint: tuple[float, ...] = ()


class Place(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Where a chunk is in its document, as `Passage` describes. `line` is that of its start."""

    headings: tuple[str, ...] = ()
    anchor: str | None = None
    line: int | None = None
    slide: int | None = None
    cell: int | None = None
    sheet: str | None = None
    row: int | None = None


class Chunk(msgspec.Struct, gc=False):
    """A part of a document's text. `searched` is what is embedded and indexed for it."""

    start: int
    stop: int
    searched: str
    page: int | None = None
    place: Place = Place()


@dataclass(slots=True)
class ChunkedDocument:
    """A document ready to be stored."""

    id: str
    source: str | None  # the file that it came from
    text: str
    metadata: Metadata
    chunks: list[Chunk]
    digest: str | None = None  # the SHA-256 of that file
    writer: str | None = None  # the session that indexed it; the operator has none


Documents = Collection[ChunkedDocument]


class Row(msgspec.Struct, gc=False):
    """What a search reads of a chunk."""

    id: str
    chunk: int
    start: int
    page: int | None
    text: str
    metadata: str
    place: str | None = None  # as JSON

    def read_place(self) -> Place:
        return msgspec.json.decode(self.place, type=Place) if self.place else Place()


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
        pa.field("searched", pa.string()),
        pa.field("place", pa.string()),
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
    if not 1 <= version <= FORMAT:
        raise ToolError(
            f"Collection {name!r} is stored in format {version}, and this release of Towline "
            f"reads up to format {FORMAT}. Upgrade Towline, or use another collection."
        )
    return msgspec.json.decode(written, type=Manifest)


def format_of(stored: pa.Schema) -> int:
    return FORMAT if "searched" in stored.names else 1


def rows(stored: pa.Schema, documents: Documents, vectors: Floats | None) -> pa.Table:
    """The rows of `documents`. `vectors` has one for each of their chunks, in order."""
    records = [
        {
            "key": f"{number}:{document.id}",
            "id": document.id,
            "source": document.source,
            "digest": document.digest,
            "writer": document.writer,
            "chunk": number,
            "start": chunk.start,
            "stop": chunk.stop,
            "length": len(document.text),
            "page": chunk.page,
            "text": document.text[chunk.start : chunk.stop],
            "searched": chunk.searched,
            "place": msgspec.json.encode(chunk.place).decode(),
            "metadata": document.metadata.json,
            "tags": document.metadata.tags,
            "keys": document.metadata.keys,
        }
        for document in documents
        for number, chunk in enumerate(document.chunks)
    ]
    columns = {name: [record[name] for record in records] for name in records[0]}
    if vectors is not None:
        columns["vector"] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return pa.table(columns, schema=stored)


def read_rows(table: pa.Table) -> dict[int, Row]:
    names = (name for name in Row.__struct_fields__ if name in table.column_names)
    columns = (table[name].to_pylist() for name in names)
    return dict(zip(table["_rowid"].to_pylist(), map(Row, *columns), strict=True))


def join(chunks: list[tuple[int, str]]) -> str:
    """The text that consecutive chunks, given as (start, text), cover."""
    covered = chunks[0][0]
    parts = []
    for start, text in chunks:
        parts.append(text[covered - start :])
        covered += len(parts[-1])
    return "".join(parts)
