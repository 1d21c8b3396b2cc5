"""What `visit` holds in memory for each session: downloads under way, and kept documents."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import anyio

from sandbox.boxes.box import Box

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


class Holdings:
    def __init__(self) -> None:
        #: The latest long documents, so that their parts fit together and cost one download.
        self.kept: dict[str, Page] = {}
        self._downloads = anyio.Semaphore(MAX_DOWNLOADS, fast_acquire=True)
        self._large_download = anyio.Lock()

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
        """When all sessions keep too much, whichever keeps most loses its oldest document."""
        kept = self.kept
        kept[url] = page
        room = max(_KEPT_CHARS, len(page.text))  # or each part of a huge one would cost a download
        while len(kept) > _KEPT_DOCUMENTS or sum(len(each.text) for each in kept.values()) > room:
            self._forget_oldest()
        while sum(each._kept_bytes() for each in _sessions.values()) > MAX_KEPT_BYTES:
            max(_sessions.values(), key=Holdings._kept_bytes)._forget_oldest()

    def _kept_bytes(self) -> int:
        return sum(sys.getsizeof(page.text) for page in self.kept.values())

    def _forget_oldest(self) -> None:
        del self.kept[next(iter(self.kept))]


_sessions: WeakKeyDictionary[Box, Holdings] = WeakKeyDictionary()


def holdings_of(box: Box) -> Holdings:
    if box not in _sessions:
        _sessions[box] = Holdings()
    return _sessions[box]
