"""What every converter returns."""

from msgspec import Struct

PAGE_BREAK = "\f"


class Document(Struct, frozen=True):
    """A document's text, and its title if it has one."""

    title: str
    text: str
