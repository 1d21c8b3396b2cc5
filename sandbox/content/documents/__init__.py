"""Converters of web pages, PDFs and text files to text, which run in confined workers."""

from sandbox.content.documents.document import MAX_DOCUMENT_BYTES, PAGE_BREAK, Document
from sandbox.content.documents.html import html_to_markdown
from sandbox.content.documents.pdf import pdf_to_text
from sandbox.content.documents.plain import bytes_to_text

__all__ = [
    "MAX_DOCUMENT_BYTES",
    "PAGE_BREAK",
    "Document",
    "bytes_to_text",
    "html_to_markdown",
    "pdf_to_text",
]
