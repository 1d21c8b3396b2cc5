"""`visit`: a web page or a document as Markdown, a part at a time."""

import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit
from weakref import WeakSet

import anyio
import msgspec
from msgspec import Meta, Struct

from sandbox.content import documents
from sandbox.content.text import part_of
from sandbox.net.http.fetch import (
    ACCEPT,
    USER_AGENT,
    Reply,
    Request,
    TooLarge,
    TooManyRedirects,
    deadline,
    fetch,
)
from sandbox.net.http.service import Retries
from sandbox.server.backends import Box, OverLimit, Seconds, Section, ToolError, register_api_tool

_SECTION = "apis.visit"
_HAS_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:(?![0-9]+(/|$))", re.IGNORECASE)
_MAX_TITLE_CHARS = 500
MAX_DOWNLOADS = 16
_KEPT_DOCUMENTS = 8
_KEPT_CHARS = 10_000_000
#: For all sessions together. The longest text, at four bytes a character, fits.
MAX_KEPT_BYTES = 256 * 2**20


class Page(NamedTuple):
    """A whole document. `url` is where it was found, after any redirects."""

    url: str
    title: str
    text: str


class SessionState:
    """What `visit` holds in memory for one session: downloads under way, and kept documents."""

    def __init__(self) -> None:
        #: The latest long documents, so that their parts fit together and cost one download.
        self.kept: dict[str, Page] = {}
        self._downloads = anyio.Semaphore(MAX_DOWNLOADS, fast_acquire=True)
        self._large_download = anyio.Lock()
        _states.add(self)

    @asynccontextmanager
    async def downloading(self) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Wait for a turn, and yield a `Request.wait_for_room`: large replies go one at a time."""
        async with self._downloads, AsyncExitStack() as held:
            has_room = False

            async def wait_for_room() -> None:
                nonlocal has_room
                if not has_room:
                    await held.enter_async_context(self._large_download)
                    has_room = True

            yield wait_for_room

    def keep(self, url: str, page: Page) -> None:
        """Keep a document. Past the shared limit, whoever keeps most loses their oldest."""
        kept = self.kept
        kept[url] = page
        room = max(_KEPT_CHARS, len(page.text))  # or each part of a huge one would cost a download
        while len(kept) > _KEPT_DOCUMENTS or sum(len(each.text) for each in kept.values()) > room:
            self._forget_oldest()
        while sum(each._kept_bytes() for each in _states) > MAX_KEPT_BYTES:
            max(_states, key=SessionState._kept_bytes)._forget_oldest()

    def _kept_bytes(self) -> int:
        return sum(sys.getsizeof(page.text) for page in self.kept.values())

    def _forget_oldest(self) -> None:
        del self.kept[next(iter(self.kept))]


#: Every session's state, for the limit that they share. An entry goes when its session ends.
_states: WeakSet[SessionState] = WeakSet()


class VisitSettings(Section, frozen=True):
    page_chars: Annotated[int, Meta(ge=100, le=150_000)] = 20_000
    max_download_mb: Annotated[int, Meta(ge=1, le=documents.MAX_DOCUMENT_BYTES >> 20)] = 50
    max_redirects: Annotated[int, Meta(ge=0, le=50)] = 20
    timeout: Seconds = 60
    retries: Retries = 1
    user_agent: Annotated[str, Meta(pattern=r"^[ -~]+$")] = USER_AGENT


class Visit(Struct):
    """One part of a document. `url` is where it was found, after any redirects."""

    url: str
    title: str
    content: str
    total_chars: int
    next_offset: int | None


@register_api_tool("visit", settings=VisitSettings, read_only=True)
async def visit(
    url: Annotated[str, Meta(max_length=16_384)],
    offset: Annotated[int, Meta(ge=0)] = 0,
    *,
    box: Box,
    session_info: dict[str, Any],
    **config: Any,
) -> Visit:
    """Read a web page, or a PDF, Office or text file, as Markdown.

    No JavaScript runs. For pages that need it, and for your own localhost, use the browser.

    Args:
        offset: A result's `next_offset`, to read on.
    """
    settings = msgspec.convert(config, VisitSettings)
    state = session_info.get("state") or session_info.setdefault("state", SessionState())
    if not offset or (page := state.kept.get(url)) is None:
        state.kept.pop(url, None)
        async with state.downloading() as wait_for_room:
            with deadline(settings.timeout, f"{_SECTION}.timeout"):
                reply = await _download(url, box, settings, wait_for_room)
                page = await _read(reply, settings.timeout)
        if len(page.text) > settings.page_chars:
            state.keep(url, page)
    part = part_of(page.text, offset, settings.page_chars)
    return Visit(page.url, page.title, part.text, len(page.text), part.next_offset)


async def _download(
    url: str, box: Box, settings: VisitSettings, wait_for_room: Callable[[], Awaitable[None]]
) -> Reply:
    url = url.strip()
    request = Request(
        url=url if _HAS_SCHEME.match(url) else f"https://{url}",
        headers={"Accept": ACCEPT, "User-Agent": settings.user_agent},
        max_bytes=settings.max_download_mb << 20,
        max_redirects=settings.max_redirects,
        wait_for_room=wait_for_room,
    )
    try:
        reply = await fetch(box.egress, request, settings.retries)
    except TooLarge:
        raise OverLimit(
            f"The document is over {settings.max_download_mb} MiB ({_SECTION}.max_download_mb). "
            "Download it with curl instead."
        ) from None
    except TooManyRedirects:
        raise OverLimit(
            f"The URL redirects more than {settings.max_redirects} times "
            f"({_SECTION}.max_redirects)."
        ) from None
    reply.raise_for_status()
    return reply


async def _read(reply: Reply, timeout: float) -> Page:
    head, name = reply.body[: documents.HEAD_BYTES], urlsplit(reply.url).path
    try:
        format = documents.format_of(head, name, reply.media_type)
    except ToolError as error:
        raise ToolError(f"{error} Download it with curl instead.") from None
    options = documents.Options(reply.url, reply.charset)
    document = await documents.read_document(reply.body, format, options, timeout=timeout)
    if format == "html" and not document.text:
        raise ToolError("The page has no text without JavaScript. Open it in the browser.")
    text = "".join(f"[Warning: {warning}]\n\n" for warning in document.warnings) + document.text
    return Page(reply.url, document.title[:_MAX_TITLE_CHARS], text)
