"""What the browser's tools take and return."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sandbox.server.backends import Image

MAX_MESSAGE_CHARS = 2000

Ref = Annotated[str, Meta(min_length=1, max_length=64)]
Selector = Annotated[str, Meta(min_length=1, max_length=10_000)]
Pixels = Annotated[float, Meta(ge=-1e7, le=1e7)]
Offset = Annotated[int, Meta(ge=0)]
Quality = Annotated[int, Meta(ge=1, le=100)]


class Event(Struct, omit_defaults=True):
    """Something that has happened since the last result."""

    type: Literal[
        "navigation",
        "tab_opened",
        "tab_closed",
        "dialog",
        "download",
        "file_chooser",
        "crash",
        "error",
        "authentication",
    ]
    tab: int | None = None
    url: str | None = None
    #: A dialog's kind: alert, confirm, prompt or beforeunload.
    kind: str | None = None
    message: str | None = None
    #: Where a download is in the workspace.
    path: str | None = None


class OpenDialog(Struct):
    kind: str
    message: str
    default_text: str


class ScrollPosition(Struct):
    """How many pixels the page is scrolled, and how many it can be."""

    x: int
    y: int
    max_x: int
    max_y: int


class PageState(Struct, omit_defaults=True):
    """The active tab after a call. `snapshot` is null if it was skipped, or `changes` tells it."""

    url: str
    title: str
    tab: int
    snapshot: str | None
    truncated: bool
    events: list[Event]
    #: The lines of the snapshot that have come or changed (`+`) or gone (`-`) since the last one.
    changes: str | None = None
    #: After browser:scroll.
    scroll: ScrollPosition | None = None
    #: What to pass to browser:snapshot for the rest.
    next_offset: int | None = None
    #: The HTTP status of the tab's document.
    status: int | None = None
    loading: bool = False
    #: A question that holds the page still until browser:dialog answers it.
    dialog: OpenDialog | None = None


class Field(Struct, forbid_unknown_fields=True):
    value: Annotated[str, Meta(max_length=1_000_000)] | bool | list[str]
    ref: Ref | None = None
    selector: Selector | None = None


class Printed(Struct):
    path: str
    size: int


class PageText(Struct):
    url: str
    title: str
    content: str
    truncated: bool
    next_offset: int | None


class Evaluated(Struct):
    value: Any
    events: list[Event]


class TabInfo(Struct):
    id: int
    url: str
    title: str
    active: bool


class Tabs(Struct):
    tabs: list[TabInfo]


class LiveFrame(Image):
    tab: int
    url: str


class Download(Struct):
    url: str
    state: Literal["running", "saved", "failed"] = "running"
    path: str | None = None
    error: str | None = None


class Downloads(Struct):
    downloads: list[Download]


class ConsoleLine(Struct):
    level: str
    text: str
    source: str


class ConsoleLog(Struct):
    messages: list[ConsoleLine]
    #: Exceptions that no script caught.
    errors: list[str]


class Exchange(Struct):
    method: str
    url: str
    type: str
    status: int | None = None
    error: str | None = None


class NetworkLog(Struct):
    requests: list[Exchange]


class StorageState(Struct):
    """Cookies, local storage and IndexedDB, in Playwright's storage-state format."""

    cookies: list[dict[str, Any]] = []
    origins: list[dict[str, Any]] = []


class Exported(Struct, omit_defaults=True):
    state: StorageState | None = None
    path: str | None = None


class Imported(Struct):
    cookies: int
    origins: int
