"""The reader of documents behind `rag:index`, `visit` and `file:read`. It parses in workers."""

from sandbox.content.documents.document import MAX_DOCUMENT_BYTES, PAGE_BREAK, Document, Options
from sandbox.content.documents.formats import HEAD_BYTES, format_of
from sandbox.content.documents.reader import html_to_markdown, read_document

__all__ = [
    "HEAD_BYTES",
    "MAX_DOCUMENT_BYTES",
    "PAGE_BREAK",
    "Document",
    "Options",
    "format_of",
    "html_to_markdown",
    "read_document",
]
