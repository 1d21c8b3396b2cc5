"""Runs a format's reader in a confined worker, within the limits that all formats share.

A reader is a module with `read(data, options)`, and `preload()`, which imports all that `read`
needs. The gateway imports the module too, so a parsing library is imported only inside those two.
"""

from importlib import import_module
from typing import Any

from sandbox.content.documents.document import (
    MAX_DOCUMENT_BYTES,
    MAX_TEXT_CHARS,
    Document,
    Options,
)
from sandbox.content.documents.formats import Format
from sandbox.workers import run_in_worker
from schemas.errors import OverLimit

_MAX_REPLY_BYTES = 4 * MAX_TEXT_CHARS + MAX_DOCUMENT_BYTES // 2


async def read_document(
    data: bytes | str, format: Format, options: Options, *, timeout: float = 60
) -> Document:
    """Read a file in the format that `format_of` found. Only HTML may be given as a string.

    Raises:
        ToolError: The file is damaged, locked, too large, too slow to read or crashes its reader.
    """
    if len(data) > MAX_DOCUMENT_BYTES:
        raise OverLimit(f"The document is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB.")
    reader = reader_of(format)
    return await run_in_worker(
        reader.read,
        data,
        options,
        returns=Document,
        max_bytes=_MAX_REPLY_BYTES,
        timeout=timeout,
        doing="Reading the document",
        preload=reader.preload,
    )


async def html_to_markdown(
    html: str | bytes, *, url: str | None = None, charset: str | None = None, timeout: float = 30
) -> Document:
    """Convert a page, keeping its headings, lists, tables, code and links."""
    return await read_document(html, "html", Options(url, charset), timeout=timeout)


def reader_of(format: Format) -> Any:
    return import_module(f"{__package__}.{format}")
