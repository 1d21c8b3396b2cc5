"""Turns web pages and PDFs into text, in worker processes that no file can use against us."""

from sandbox.documents.document import PAGE_BREAK, Document
from sandbox.documents.html import html_to_markdown
from sandbox.documents.pdf import pdf_to_text
from sandbox.documents.plain import bytes_to_text
from sandbox.documents.worker import MAX_DOCUMENT_BYTES

__all__ = [
    "MAX_DOCUMENT_BYTES",
    "PAGE_BREAK",
    "Document",
    "bytes_to_text",
    "html_to_markdown",
    "pdf_to_text",
]
