"""Turns files and inline documents into chunked documents.

Each input is read twice: first to check all of it, so that a broken file changes nothing, and then
to produce its documents one at a time. In between, a file's text waits in a temporary file.
"""

import hashlib
import posixpath
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
import msgspec
import numpy as np

from sandbox.content.documents import HEAD_BYTES, Options, format_of, outline, read_document
from sandbox.content.documents.document import Document as ReadDocument
from sandbox.content.documents.document import Heading
from sandbox.content.documents.formats import suffix_of, unreadable
from sandbox.content.documents.plain import decode
from schemas.errors import OverLimit

from ...protocol import PIECE_BYTES, Served, TempFile
from ...settings import MAX_METADATA_BYTES, MAX_RECORDS, MAX_REPEATED_METADATA_BYTES
from ...types import Document
from ..storage import metadata
from ..storage.layout import ChunkedDocument, Place
from .chunking import Structure, chunks_of
from .records import ColumnTypes, Record, Table, exact, read_csv, read_json_lines, read_sheet

BLANK = "it holds no text"
_NO_RECORDS = "it holds no records"

_BINARY = re.compile("[\0-\x06]")
_SHORT = 256  # a longer value of a record is text to search, and not something to filter by
_MAX_FIELDS_BYTES = 4096
_ID_FIELDS = ("id", "_id", "ID", "Id")
_LARGE_BYTES = 2**20
_SUFFIX_OF_TYPE = {
    "text/csv": ".csv",
    "text/tab-separated-values": ".tsv",
    "text/markdown": ".md",
    "application/x-ndjson": ".jsonl",
    "application/jsonl": ".jsonl",
}


@dataclass
class Source:
    """A file that has been checked, or a call's inline documents.

    `documents` does the work of parsing, so it is iterated in a worker thread. It yields `count`
    documents, of which the blank ones have no chunks.
    """

    documents: Callable[[], Iterator[ChunkedDocument]]
    count: int
    size: int = 0
    path: str | None = None
    digest: str | None = None
    blank: str | None = None  # why a file has no documents
    warnings: list[str] = field(default_factory=list)


class _Text:
    """A file's text. Iterating it yields its lines from the start, until the call is cancelled."""

    def __init__(self, file: TempFile, text: str, checkpoint: Callable[[], None]) -> None:
        self._file = file
        self._checkpoint = checkpoint
        self.length = len(text)
        self.is_blank = _is_blank(text)
        for start in range(0, len(text), PIECE_BYTES):
            file.add(text[start : start + PIECE_BYTES].encode())

    def read(self) -> str:
        self._file.seek(0)
        return self._file.read().decode()

    def __iter__(self) -> Iterator[str]:
        self._file.seek(0)
        while lines := self._file.readlines(2**16):
            self._checkpoint()
            yield from map(bytes.decode, lines)


class _RecordIds:
    """Finds a field in which every record has a different value, in 8 bytes for each record."""

    def __init__(self) -> None:
        self._hashes = {key: array("q") for key in _ID_FIELDS}

    def observe(self, record: Record) -> None:
        for key in list(self._hashes):
            if isinstance(value := record.get(key), str | int):
                self._hashes[key].append(hash(str(value)[:_SHORT]))
            else:
                del self._hashes[key]

    def field(self) -> str | None:
        for key, hashes in self._hashes.items():
            if np.diff(np.sort(hashes)).all():
                return key
        return None


class Parser(ExitStack):
    """Reads the input of one request, and removes its temporary files on exit.

    Args:
        shared: Metadata that each document gets, under its own.
        checkpoint: Called often in worker threads. It raises if the work is to stop.
    """

    def __init__(
        self, chunk_bytes: int, shared: dict[str, Any], checkpoint: Callable[[], None]
    ) -> None:
        super().__init__()
        self._chunk_bytes = chunk_bytes
        self._shared = shared
        self._checkpoint = checkpoint

    def inline(self, documents: list[Document]) -> tuple[Source, list[str]]:
        """The documents that have text, and the ids of the blank ones."""
        latest = {document.id: document for document in documents}.values()
        for document in latest:
            self._checkpoint()
            try:
                self._check(None, len(document.text), document.metadata or {})
            except OverLimit as error:
                raise OverLimit(f"Document {document.id!r}: {error}. Nothing was stored.") from None
        filled = [document for document in latest if not _is_blank(document.text)]

        def chunked() -> Iterator[ChunkedDocument]:
            for each in filled:
                # An id may be a file's name, or anything else.
                structure = Structure(headings=self._outline(each.text, suffix_of(each.id)))
                yield self._chunk(each.id, None, each.text, each.metadata or {}, structure)

        source = Source(chunked, len(filled), size=sum(len(each.text) for each in filled))
        return source, [document.id for document in latest if _is_blank(document.text)]

    async def file(
        self, path: str, content: TempFile, served: Served | None, decoding: anyio.CapacityLimiter
    ) -> Source:
        """Check a file and return it as a source, or raise the reason to skip it.

        Args:
            served: How it was answered, if `path` is a URL.
            decoding: Limits how many large files are whole in memory, as they are while decoded.
        """
        name = unquote(urlsplit(served.url).path) if served else path
        served = served or Served("", "", None)
        digest, head = await anyio.to_thread.run_sync(_identify, content)
        format = format_of(head, name, served.media_type, for_search=True)
        label = _label(name)
        if format == "plain":
            limiter = decoding if content.size > _LARGE_BYTES else None
            decoded = partial(self._decode, content, served.charset)
            text = await anyio.to_thread.run_sync(decoded, limiter=limiter)
            suffix = _SUFFIX_OF_TYPE.get(served.media_type) or suffix_of(name)
            source = await anyio.to_thread.run_sync(self._plain, path, label, suffix, text)
        else:
            # These run in confined workers, never in this process, which has every owner's data.
            options = Options(served.url or None, served.charset, for_search=True)
            data = await anyio.to_thread.run_sync(content.read)
            document = await read_document(data, format, options)
            source = await anyio.to_thread.run_sync(self._converted, path, label, document)
        source.path, source.size, source.digest = path, content.size, digest
        source.warnings = [f"{path}: {warning}" for warning in source.warnings]
        return source

    def _plain(self, path: str, label: str, suffix: str, text: _Text) -> Source:
        if suffix in (".jsonl", ".ndjson"):
            read, check = partial(read_json_lines, text), partial(self._check_record, path)
            return self._records(path, [label], None, read, check, lambda record: record)
        if suffix in (".csv", ".tsv"):
            return self._table(path, label, None, read_csv(text))

        def structure(whole: str) -> Structure:
            known = outline.MARKDOWN_SUFFIXES | outline.PROSE_SUFFIXES | outline.CODE_SUFFIXES
            headings = self._outline(whole, suffix) if suffix in known else []
            return Structure([label], headings, place=Place(line=1))

        return self._single_document(path, text, {}, structure)

    def _outline(self, text: str, suffix: str) -> list[Heading]:
        if suffix in outline.CODE_SUFFIXES:
            return outline.of_code(text, self._chunk_bytes)
        return outline.of_markdown(text, certain=suffix in outline.MARKDOWN_SUFFIXES)

    def _converted(self, path: str, label: str, document: ReadDocument) -> Source:
        title, headings, unit = document.title[:_SHORT], document.headings, document.unit

        def structure(whole: str) -> Structure:
            found = outline.of_markdown(whole) if headings is None else headings
            return Structure([label, title], found, unit)

        if document.sheets:
            source = _joined(
                [
                    self._table(path, label, sheet.name, read_sheet(self._spool(sheet.csv)))
                    for sheet in document.sheets
                ]
            )
        else:
            fields = {"title": title} if title else {}
            source = self._single_document(path, self._spool(document.text), fields, structure)
        source.warnings += document.warnings
        return source

    def _chunk(
        self, id: str, path: str | None, text: str, fields: Record, structure: Structure
    ) -> ChunkedDocument:
        chunks = chunks_of(text, structure, self._chunk_bytes, self._checkpoint)
        return ChunkedDocument(id, path, text, self._metadata(path, fields), chunks)

    def _metadata(self, path: str | None, fields: Record) -> metadata.Metadata:
        return metadata.encode(self._shared | ({"path": path} if path else {}) | fields)

    @cached_property
    def _shared_bytes(self) -> int:
        return self._metadata(None, {}).row_bytes

    def _check(self, path: str | None, length: int, fields: Record) -> None:
        """Raise OverLimit if a document of `length` characters can't have that metadata."""
        size = self._metadata(path, fields).row_bytes if path or fields else self._shared_bytes
        repeated = size * (length // self._chunk_bytes)
        if repeated > MAX_REPEATED_METADATA_BYTES:
            raise OverLimit(
                f"its metadata is stored with each chunk, and would take {repeated >> 20} MiB, "
                f"over the limit of {MAX_REPEATED_METADATA_BYTES >> 20}; shorten it or the text"
            )

    def _check_record(self, path: str, record: Record) -> None:
        text, fields = _text_and_fields(record, record)
        self._check(path, len(text), fields)

    def _spool(self, text: str) -> _Text:
        return _Text(self.enter_context(TempFile()), text, self._checkpoint)

    def _decode(self, content: TempFile, charset: str | None) -> _Text:
        text = decode(content.read(), charset).replace("\r\n", "\n").replace("\r", "\n")
        if _BINARY.search(text):
            raise unreadable("binary data")
        return self._spool(text)

    def _single_document(
        self, path: str, text: _Text, fields: Record, structure: Callable[[str], Structure]
    ) -> Source:
        def documents() -> Iterator[ChunkedDocument]:
            whole = text.read()
            yield self._chunk(path, path, whole, fields, structure(whole))

        self._check(path, text.length, fields)
        return Source(lambda: iter(()), 0, blank=BLANK) if text.is_blank else Source(documents, 1)

    def _table(self, path: str, label: str, sheet: str | None, table: Table) -> Source:
        """The records of a CSV file or of a sheet, and any notes above them."""
        types = ColumnTypes(table.delimiter)
        # Cells are flat, so a row can be refused only if it or the call's metadata is large.
        may_overflow = len(self._metadata(path, {}).json) + _MAX_FIELDS_BYTES > MAX_METADATA_BYTES

        def check(record: Record) -> None:
            types.observe(record)
            if may_overflow or sum(map(len, record.values())) > 100 * self._chunk_bytes:
                self._check_record(path, record)

        names = [label, sheet or ""]
        title = table.notes[:_SHORT].replace("\n", ", ")
        source = self._records(path, [*names, title], sheet, table.__iter__, check, types.convert)
        where = f"sheet {sheet!r}: " if sheet else ""
        source.warnings = [where + warning for warning in [*table.warnings, *types.warnings()]]
        # A sheet of one row is no table, and a file with only a header is one that was emptied.
        text = table.notes if source.count else sheet and table.as_text()
        if not text:
            return source
        id, structure = (
            f"{path}#{sheet}" if sheet else path,
            Structure(names, place=Place(sheet=sheet)),
        )
        return _joined(
            [Source(lambda: iter([self._chunk(id, path, text, {}, structure)]), 1), source]
        )

    def _records(
        self,
        path: str,
        names: list[str],
        sheet: str | None,
        read: Callable[[], Iterable[tuple[int, Record]]],
        check: Callable[[Record], None],
        convert: Callable[[Record], Record],
    ) -> Source:
        ids, count = _RecordIds(), 0
        for count, (_, record) in enumerate(read(), 1):
            _check_count(count)
            ids.observe(exact(record))
            check(record)
        key = ids.field()

        def documents() -> Iterator[ChunkedDocument]:
            for number, (row, record) in enumerate(read(), 1):
                name = str(exact(record)[key])[:_SHORT] if key else row if sheet else number
                id = f"{path}#{sheet}!{name}" if sheet else f"{path}#{name}"
                text, fields = _text_and_fields(record, convert(record))
                structure = Structure(names, place=Place(sheet=sheet, row=row))
                if isinstance(record.get("text"), str):  # it is a document in its own right
                    structure.names = [_plain(fields.get("title") or "")]
                    structure.headings = self._outline(text, "")
                yield self._chunk(id, path, text, fields, structure)

        return Source(documents, count, blank=None if count else _NO_RECORDS)


def _joined(sources: list[Source]) -> Source:
    _check_count(count := sum(source.count for source in sources))
    return Source(
        lambda: (document for source in sources for document in source.documents()),
        count,
        blank=None if count else _NO_RECORDS,
        warnings=[warning for source in sources for warning in source.warnings],
    )


def _check_count(records: int) -> None:
    if records > MAX_RECORDS:
        raise OverLimit(f"more than the limit of {MAX_RECORDS:,} records; split it")


def _label(path: str) -> str:
    """The words of a file's name and of its folder's, which say what its text is about."""
    folder, name = posixpath.split(path.removesuffix(".gz"))
    words = f"{posixpath.basename(folder)} {posixpath.splitext(name)[0]}"
    return re.sub(r"[\W_]+", " ", words).strip()


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


def _identify(content: TempFile) -> tuple[str, bytes]:
    """A file's SHA-256 and its first bytes. Leaves it at its start."""
    content.seek(0)
    digest = hashlib.sha256(start := content.read(HEAD_BYTES))
    while piece := content.read(PIECE_BYTES):
        digest.update(piece)
    content.seek(0)
    return digest.hexdigest(), start


def _text_and_fields(record: Record, typed: Record) -> tuple[str, Record]:
    """A record's text and metadata. Every value ends up in at least one of the two."""
    has_text = isinstance(record.get("text"), str)
    values = {key: value for key, value in typed.items() if not (has_text and key == "text")}
    if isinstance(own := values.get("metadata"), dict) and not own.keys() & values.keys():
        values |= values.pop("metadata")

    fields = {}
    room = _MAX_FIELDS_BYTES
    for key, value in values.items():
        size = len(msgspec.json.encode([key, value]))
        if size <= min(room, 4 * _SHORT) and len(_plain(value)) <= _SHORT:
            fields[key] = value
            room -= size

    if not has_text:
        return _lines(record), fields
    title = _plain(record["title"]) if "title" in fields and record.get("title") else ""
    rest = _lines({key: value for key, value in values.items() if key not in fields})
    return "\n\n".join(filter(None, (title, record["text"], rest))), fields


def _lines(record: Record) -> str:
    return "\n".join(f"{k}: {_plain(v)}" for k, v in record.items() if v not in (None, ""))


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
