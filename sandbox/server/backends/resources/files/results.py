"""What the `file:*` tools return."""

from typing import Literal

from msgspec import Struct

from schemas.content import Image


class Position(Struct):
    offset: int
    column: int


class Page(Struct):
    path: str
    size: int
    content: str
    #: The parameters that read on from here, unless this is the end.
    next: Position | None = None
    truncated: bool = False
    encoding: str | None = None
    note: str | None = None
    image: Image | None = None


class Written(Struct):
    path: str
    size: int


class Edited(Struct):
    path: str
    replacements: int
    #: Where the first one begins.
    line: int


class Entry(Struct, omit_defaults=True):
    name: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    #: Seconds since 1970.
    modified: int
    target: str | None = None
    #: Whether a .gitignore names it.
    ignored: bool = False


class Skipped(Struct):
    path: str
    reason: str


class Listing(Struct):
    path: str
    #: The directory's permissions.
    mode: int
    entries: list[Entry]
    truncated: bool
    skipped: list[Skipped]
    #: Why nothing was found, if the call may be at fault.
    note: str | None


class Match(Struct, omit_defaults=True):
    path: str
    line: int
    column: int
    text: str
    #: Whether a .gitignore names its file.
    ignored: bool = False


class Matches(Struct):
    matches: list[Match]
    truncated: bool
    skipped: list[Skipped]
    #: Why nothing was found, if the call may be at fault.
    note: str | None


class Downloaded(Struct):
    path: str
    size: int
    sha256: str
    #: Its permissions.
    mode: int
