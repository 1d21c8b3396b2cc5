"""What every converter returns."""

from typing import Annotated

from msgspec import Meta, Struct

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
        """This runs in the worker, and again as the gateway decodes the worker's reply."""
        if len(self.text) + len(self.title) > MAX_TEXT_CHARS:
            raise OverLimit(
                f"The document's text is over the limit of {MAX_TEXT_CHARS:,} characters."
            )
