"""Runs a converter in a worker process, within the limits that all documents share."""

from collections.abc import Callable

from sandbox.content.documents.document import MAX_PAGES, MAX_TEXT_CHARS, Document
from sandbox.workers import run_in_worker
from schemas.errors import OverLimit

MAX_DOCUMENT_BYTES = 100 * 2**20
_MAX_REPLY_BYTES = 4 * MAX_TEXT_CHARS + 5 * MAX_PAGES + 100


async def convert_in_worker(
    convert: Callable[..., Document],
    source: str | bytes,
    *options: object,
    preload: Callable[[], object],
    timeout: float,
) -> Document:
    """Return `convert(source, *options)`. `preload` and `timeout` are as for `run_in_worker`."""
    if len(source) > MAX_DOCUMENT_BYTES:
        raise OverLimit(f"The document is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB.")
    return await run_in_worker(
        convert,
        source,
        *options,
        returns=Document,
        max_bytes=_MAX_REPLY_BYTES,
        timeout=timeout,
        doing="Reading the document",
        preload=preload,
    )
