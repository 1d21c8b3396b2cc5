"""A document's text, and the running of any converter in a worker, within shared limits."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from sandbox.workers import run_in_worker
from schemas.errors import OverLimit

PAGE_BREAK = "\f"
MAX_TEXT_CHARS = 50_000_000
MAX_PAGES = 1_000_000


class Document(Struct, frozen=True):
    """A document's text, and its title if it has one. `scanned_pages` are only pictures."""

    title: str
    text: str
    scanned_pages: Annotated[tuple[int, ...], Meta(max_length=MAX_PAGES)] = ()

    def __post_init__(self) -> None:
        """Check the length: in the worker, and again as the gateway decodes the worker's reply."""
        if len(self.text) + len(self.title) > MAX_TEXT_CHARS:
            raise OverLimit(
                f"The document's text is over the limit of {MAX_TEXT_CHARS:,} characters."
            )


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
