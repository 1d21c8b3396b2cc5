"""`visit`: a web page or a PDF as Markdown, a part at a time."""

import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from http.client import responses
from typing import Annotated, Any, NamedTuple
from weakref import WeakSet

import anyio
import msgspec
from msgspec import Meta, Struct

from sandbox.content import documents
from sandbox.content.text import part_of
from sandbox.net.http.fetch import Reply, Request, TooLarge, TooManyRedirects, deadline, fetch
from sandbox.net.http.service import Retries
from sandbox.server.backends import Box, OverLimit, Seconds, Section, ToolError, register_api_tool

_SECTION = "apis.visit"
_ACCEPT = "text/html, application/xhtml+xml, application/pdf, text/*;q=0.9, */*;q=0.5"
_HAS_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:(?![0-9]+(/|$))", re.IGNORECASE)
_LOOKS_LIKE_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)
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
    user_agent: Annotated[str, Meta(pattern=r"^[ -~]+$")] = "Mozilla/5.0 (compatible; Towline)"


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
    """Read a web page, a PDF or a text file as Markdown.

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
        headers={"Accept": _ACCEPT, "User-Agent": settings.user_agent},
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
    if reply.status >= 300:
        status = f"{reply.status} {responses.get(reply.status, '')}".strip()
        wait = f" Try again in {reply.retry_after:.0f} s." if reply.retry_after else ""
        raise ToolError(f"{reply.url:.300} answered {status}.{wait}")
    return reply


async def _read(reply: Reply, timeout: float) -> Page:
    """Convert a reply by what it holds: servers mislabel PDFs, and may label nothing."""
    kind = reply.headers.get("content-type", "").partition(";")[0].strip().lower()
    body, charset = reply.body, reply.charset
    declared_text = kind.startswith("text/")
    if body.startswith(b"%PDF-") or (kind == "application/pdf" and b"%PDF-" in body[:1024]):
        document = await documents.pdf_to_text(body, timeout=timeout)
        pages = dict(enumerate(document.text.split(documents.PAGE_BREAK), start=1))
        for number in pages.keys() & document.scanned_pages:  # which may have been typed on
            pages[number] = f"[Only a picture, which needs OCR]\n{pages[number]}".rstrip()
        text = "\n\n".join(f"[Page {number}]\n\n{page}" for number, page in pages.items() if page)
    elif "html" in kind or (not declared_text and _LOOKS_LIKE_HTML.match(body)):
        document = await documents.html_to_markdown(
            body, url=reply.url, charset=charset, timeout=timeout
        )
        if not (text := document.text):
            raise ToolError("The page has no text without JavaScript. Open it in the browser.")
    elif declared_text or b"\0" not in body[:8192]:
        document = await documents.bytes_to_text(body, charset=charset, timeout=timeout)
        text = document.text
    else:
        raise ToolError(
            f"That is binary data ({kind or 'no type':.100}), not a page, a PDF or text. "
            "Download it with curl instead."
        )
    return Page(reply.url, document.title[:_MAX_TITLE_CHARS], text)
