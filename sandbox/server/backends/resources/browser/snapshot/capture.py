"""Takes a tab's accessibility tree: each document writes its own, and they are joined here.

Playwright's aria snapshot shows passwords, misses what only scripts make clickable, and is slower.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import anyio

from sandbox.server.backends import OverLimit, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.scripts import SHOW_SAMPLE
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.snapshot.refs import FramePath, Refs, follow
from sandbox.server.backends.resources.browser.snapshot.tree import IN_VIEW, Tree
from sandbox.server.backends.resources.browser.snapshot.world import call_script

MAX_SNAPSHOT_CHARS = 16_000_000
_LONG_CHARS = 50_000
_FRAME_TIMEOUT = 3

T = TypeVar("T")


async def take_snapshot(
    tab: Tab, refs: Refs, *, verbose: bool = False, marked: bool = False
) -> Tree:
    """Return a tab's tree, and note its title. It is taken again if the document changes meanwhile.

    Args:
        verbose: Add links' addresses, and all the options of long lists.
        marked: Draw the refs over the page, until the next snapshot.
    """
    outdated = False
    while True:
        documents, snapshot = tab.documents, _Snapshot(tab, refs, verbose, marked)
        try:
            text = await snapshot.read(tab.devtools, tab.main_frame_id, _Place(FramePath(tab.id)))
        except pw.Error:
            await tab.evaluate("0")  # by its answer, a new document has been announced
            if tab.documents == documents:
                raise
            continue
        if snapshot.room < 0:
            raise OverLimit(
                f"The snapshot is longer than {MAX_SNAPSHOT_CHARS} characters. "
                "Pass snapshot: false, and use selectors or browser:evaluate."
            )
        if tab.documents == documents or outdated:  # some pages never stay long enough
            return await off_loop_if_long(len(text), partial(Tree, text, (tab.id, documents)))
        outdated = True


async def off_loop_if_long(chars: int, work: Callable[[], T]) -> T:
    """Do some work on a snapshot of this size. For most, a thread would cost more than the work."""
    return await anyio.to_thread.run_sync(work) if chars > _LONG_CHARS else work()


async def warm_up(tab: Tab) -> None:
    """Do a blank tab's first layout and snapshot, which are slow, before anybody waits."""
    await tab.evaluate(SHOW_SAMPLE)
    request = {"unusedPrefix": None, "indent": "", "maxChars": 0}
    await call_script(tab, tab.devtools, tab.main_frame_id, "snapshot", request)
    await tab.evaluate("document.body = document.createElement('body')")


class _Place(NamedTuple):
    """Where a document's tree goes, with the indent and the flags that its iframe passes on."""

    path: FramePath
    indent: str = ""
    flags: int = IN_VIEW


class _Snapshot:
    def __init__(self, tab: Tab, refs: Refs, verbose: bool, marked: bool) -> None:
        self._tab = tab
        self._refs = refs
        self._options = {"verbose": verbose, "marked": marked}
        #: The characters that are left for all documents. Negative once they have had too many.
        self.room = MAX_SNAPSHOT_CHARS

    async def read(self, devtools: pw.CDPSession, frame_id: str, place: _Place) -> str:
        """A document's tree, with those of its iframes."""
        path, indent, flags = place
        offered = self._refs.offer()
        request = {"unusedPrefix": offered, "indent": indent, "flags": flags, "maxChars": self.room}
        answer = await call_script(
            self._tab, devtools, frame_id, "snapshot", request | self._options
        )
        if answer is None:
            self.room = -1
            return ""
        title, prefix, *pieces = answer
        if not path.iframes:
            self._tab.title = title
        self._refs.record(offered, prefix, path)
        texts = [piece if isinstance(piece, str) else "" for piece in pieces]
        self.room -= sum(map(len, texts))

        async def fill(
            index: int, ref: str, indent: str, flags: int, window: dict[str, str]
        ) -> None:
            inner = _Place(FramePath(path.tab, (*path.iframes, ref)), indent, flags)
            texts[index] = await self._read_iframe(devtools, window["context"], inner)

        async with anyio.create_task_group() as tasks:
            for index in range(1, len(pieces), 2):
                tasks.start_soon(fill, index, *pieces[index])
        return "".join(texts)

    async def _read_iframe(self, parent: pw.CDPSession, frame_id: str, place: _Place) -> str:
        """An iframe's tree, which is empty if the iframe has gone or doesn't answer."""
        # A nested iframe gets less time, so that its parent doesn't time out with it.
        timeout = _FRAME_TIMEOUT * 0.75 ** (len(place.path.iframes) - 1)
        with anyio.move_on_after(timeout), suppress(pw.Error, ToolError):
            with suppress(pw.Error):
                devtools = self._tab.iframe_devtools.get(frame_id, parent)
                return await self.read(devtools, frame_id, place)
            devtools = await self._attach(frame_id, place.path) or parent
            return await self.read(devtools, frame_id, place)
        return ""

    async def _attach(self, frame_id: str, path: FramePath) -> pw.CDPSession | None:
        """Open a session for an iframe, if it is in another process than its parent."""
        page, sessions = self._tab.page, self._tab.iframe_devtools

        def forget(_: object = None) -> None:
            sessions.pop(frame_id, None)

        forget()
        with suppress(pw.Error):
            element = await follow(page, *path.iframes).element_handle(
                timeout=_FRAME_TIMEOUT * 1000
            )
            frame = await element.content_frame()
            await element.dispose()
            if frame:
                sessions[frame_id] = await page.context.new_cdp_session(frame)
                sessions[frame_id].on("close", forget)
        return sessions.get(frame_id)
