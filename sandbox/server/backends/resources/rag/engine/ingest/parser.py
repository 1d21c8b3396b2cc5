"""Turns files and inline documents into chunked documents.

Each input is read twice: first to check all of it, so that a broken file changes nothing, and then
to produce its documents one at a time. In between, a file's text waits in a temporary file.
"""

import hashlib
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any

import anyio
import msgspec
import numpy as np

from sandbox.content.documents import PAGE_BREAK, html_to_markdown, pdf_to_text
from sandbox.content.documents.plain import decode
from schemas.errors import OverLimit, ToolError

from ...protocol import PIECE_BYTES, TempFile
from ...settings import MAX_METADATA_BYTES, MAX_RECORDS, MAX_REPEATED_METADATA_BYTES
from ...types import Document
from ..storage import metadata
from ..storage.layout import ChunkedDocument
from . import chunking
from .records import ColumnTypes, Record, read_csv, read_json_lines

BLANK = "it holds no text"

_BINARY = re.compile("[\0-\x06]")
_SHORT = 256  # a longer value of a record is text to search, and not something to filter by
_MAX_FIELDS_BYTES = 4096
_ID_FIELDS = ("id", "_id", "ID", "Id")
_LARGE_BYTES = 2**20


@dataclass
class Source:
    """A file that has been checked, or a call's inline documents.

    `documents` does the work of parsing, so it is iterated in a worker thread. It yields `count`
    documents, of which the blank ones have no spans.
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
        source = Source(
            lambda: (self.chunk(d.id, None, d.text, d.metadata or {}) for d in filled),
            count=len(filled),
            size=sum(len(document.text) for document in filled),
        )
        return source, [document.id for document in latest if _is_blank(document.text)]

    async def file(self, path: str, content: TempFile, decoding: anyio.CapacityLimiter) -> Source:
        """Check a file and return it as a source, or raise the reason to skip it.

        Args:
            decoding: Limits how many large files are whole in memory, as they are while decoded.
        """
        suffix = PurePosixPath(path.lower().removesuffix(".gz")).suffix
        digest, start = await anyio.to_thread.run_sync(_identify, content)
        is_pdf = suffix == ".pdf" or start == b"%PDF-"
        if is_pdf or suffix in (".html", ".htm", ".xhtml"):
            # These run in confined workers, never in this process, which has every owner's data.
            convert = pdf_to_text if is_pdf else html_to_markdown
            converted = await convert(await anyio.to_thread.run_sync(content.read))
            text = await anyio.to_thread.run_sync(self._spool, converted.text)
            fields = {"title": converted.title[:_SHORT]} if converted.title else {}
            source = self._single_document(path, text, fields, paged=is_pdf)
            if scans := converted.scanned_pages:
                pages = ", ".join(map(str, scans[:20])) + (", ..." if scans[20:] else "")
                source.warnings = [f"{path}: these pages are only pictures, and need OCR: {pages}"]
        else:
            limiter = decoding if content.size > _LARGE_BYTES else None
            text = await anyio.to_thread.run_sync(self._decode, content, limiter=limiter)
            if suffix in (".jsonl", ".ndjson"):
                source = await anyio.to_thread.run_sync(self._json_lines, path, text)
            elif suffix in (".csv", ".tsv"):
                source = await anyio.to_thread.run_sync(self._csv, path, text)
            else:
                source = self._single_document(path, text, {})
        source.path, source.size, source.digest = path, content.size, digest
        return source

    def chunk(
        self, id: str, path: str | None, text: str, fields: Record, paged: bool = False
    ) -> ChunkedDocument:
        """Cut a text into chunks. If it is `paged`, no chunk crosses a page break."""
        spans: list[tuple[int, int, int | None]] = []
        pages = [page + PAGE_BREAK for page in text.split(PAGE_BREAK)] if paged else [text]
        at = 0
        for number, page in enumerate(pages, 1):
            found = chunking.split(page, self._chunk_bytes, self._checkpoint)
            for index, (start, end) in enumerate(found):
                # A page's first chunk takes in any blank pages before it.
                begin = at + start if index else spans[-1][1] if spans else 0
                spans.append((begin, min(at + end, len(text)), number if paged else None))
            at += len(page)
        if spans:
            spans[-1] = spans[-1][0], len(text), spans[-1][2]
        return ChunkedDocument(id, path, text, self._metadata(path, fields), spans)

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

    def _decode(self, content: TempFile) -> _Text:
        text = decode(content.read(), None).replace("\r\n", "\n").replace("\r", "\n")
        if _BINARY.search(text):
            raise ToolError(
                "not text (it is binary, or UTF-16 without a byte order mark). Convert it to text, "
                "HTML, PDF, CSV or JSON Lines"
            )
        return self._spool(text)

    def _single_document(
        self, path: str, text: _Text, fields: Record, paged: bool = False
    ) -> Source:
        self._check(path, text.length, fields)
        if text.is_blank:
            return Source(lambda: iter(()), 0, blank=BLANK)
        return Source(lambda: iter([self.chunk(path, path, text.read(), fields, paged)]), 1)

    def _json_lines(self, path: str, text: _Text) -> Source:
        read, check = partial(read_json_lines, text), partial(self._check_record, path)
        return self._records(path, read, check, lambda record: record)

    def _csv(self, path: str, text: _Text) -> Source:
        table = read_csv(text)
        types = ColumnTypes(table.delimiter)
        # Cells are flat, so a row can be refused only if it or the call's metadata is large.
        may_overflow = len(self._metadata(path, {}).json) + _MAX_FIELDS_BYTES > MAX_METADATA_BYTES

        def check(record: Record) -> None:
            types.observe(record)
            if may_overflow or sum(map(len, record.values())) > 100 * self._chunk_bytes:
                self._check_record(path, record)

        source = self._records(path, table.__iter__, check, types.convert)
        source.warnings = [f"{path}: {warning}" for warning in types.warnings()]
        if table.heading and source.count:
            rows = source.documents

            def documents() -> Iterator[ChunkedDocument]:
                yield self.chunk(path, path, table.heading, {})
                yield from rows()

            source.documents, source.count = documents, source.count + 1
        return source

    def _records(
        self,
        path: str,
        read: Callable[[], Iterable[Record]],
        check: Callable[[Record], None],
        convert: Callable[[Record], Record],
    ) -> Source:
        ids, count = _RecordIds(), 0
        for count, record in enumerate(read(), 1):
            if count > MAX_RECORDS:
                raise OverLimit(f"more than the limit of {MAX_RECORDS:,} records; split it")
            ids.observe(record)
            check(record)
        key = ids.field()

        def documents() -> Iterator[ChunkedDocument]:
            for number, record in enumerate(read(), 1):
                name = str(record[key])[:_SHORT] if key else number
                yield self.chunk(f"{path}#{name}", path, *_text_and_fields(record, convert(record)))

        return Source(documents, count, blank=None if count else "it holds no records")


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


def _identify(content: TempFile) -> tuple[str, bytes]:
    """A file's SHA-256 and its first five bytes. Leaves it at its start."""
    content.seek(0)
    digest = hashlib.sha256(start := content.read(5))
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
