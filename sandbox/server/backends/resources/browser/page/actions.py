"""What every call on a page goes through: a deadline, dialogs, crashes, and its result."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio
from msgspec.structs import replace

from sandbox.content.text import part_of
from sandbox.server.backends import OverLimit, TimedOut, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.dialogs import DialogOpen
from sandbox.server.backends.resources.browser.page.errors import explain
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.page.tabs import Window
from sandbox.server.backends.resources.browser.snapshot.capture import (
    off_loop_if_long,
    take_snapshot,
)
from sandbox.server.backends.resources.browser.snapshot.changes import Reader
from sandbox.server.backends.resources.browser.snapshot.refs import Refs
from sandbox.server.backends.resources.browser.snapshot.tree import SHORT_PAGE_CHARS, Tree
from sandbox.server.backends.resources.browser.types import PageState

T = TypeVar("T")

#: Seconds that a result waits for all that its action began, before it says `loading`.
_SETTLE_TIMEOUT = 10
_CRASHED = "The page or Chromium crashed during the call. The next call gets a working tab."


class Actions:
    """Runs a session's calls on its active tab, and builds their results."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.refs = Refs()
        self._reader: Reader | None = None
        self._last_url = ""

    async def run(self, work: Callable[[Tab], Awaitable[T]], timeout: float | None = None) -> T:
        """Do work on the active tab. Raises DialogOpen if a dialog is, or gets, in its way."""
        window = self.window
        timeout = timeout or window.settings.default_timeout
        tab = await self.current()
        self.window.dialogs.require_none()
        crashes = window.crashes

        async def cancel_when_blocked() -> None:
            while not window.dialogs.waiting and window.crashes == crashes:
                await window.changed.wait()
            tasks.cancel_scope.cancel()

        failure: Exception | None = None
        async with anyio.create_task_group() as tasks:
            tasks.cancel_scope.deadline = anyio.current_time() + timeout
            tasks.start_soon(cancel_when_blocked)
            try:
                return await work(tab)
            except pw.TimeoutError as error:
                await tab.evaluate("0")  # if a script is the cause, it has until the deadline
                failure = error
            except Exception as error:
                failure = error  # raised outside, where no exception group wraps it
            finally:
                tasks.cancel_scope.cancel()
        if isinstance(failure, pw.Error):
            await window.chromium.check()
        if window.crashes != crashes or window.chromium.gone.is_set():
            raise self._crash()
        if failure:
            raise explain(failure) if isinstance(failure, pw.Error) else failure
        self.window.dialogs.require_none()
        await tab.interrupt()
        raise TimedOut(f"The page took longer than {timeout:g} s, and what held it was stopped.")

    async def act(
        self,
        action: Callable[[Tab], Awaitable[object]],
        snapshot: bool | None,
        timeout: float | None = None,
        *,
        scrolls: bool = False,
    ) -> PageState:
        """Run an action, wait for what it starts, and describe the page as `report` does."""
        self.window.dialogs.require_none()
        self.window.settler.forget()

        async def act_on(tab: Tab) -> None:
            try:
                await action(tab)
            except pw.Error:
                if not tab.page.is_closed() or self.window.chromium.gone.is_set():
                    raise

        with suppress(DialogOpen):
            await self.run(act_on, timeout)
        return await self.report(snapshot, timeout, settle=True, scrolls=scrolls)

    def start_afresh(self) -> None:
        """Have the next result show the page, and not only its changes."""
        self._reader = None

    async def report(
        self,
        snapshot: bool | None,
        timeout: float | None = None,
        *,
        settle: bool = False,
        scrolls: bool = False,
    ) -> PageState:
        """Describe the active tab.

        Args:
            snapshot: True for all of it, false for none, None for what is new to the caller.
            settle: First wait for what the last action started.
            scrolls: What has come into view counts as new.
        """
        settle_timeout = min(_SETTLE_TIMEOUT, (timeout or _SETTLE_TIMEOUT * 2) / 2)

        async def look(tab: Tab) -> tuple[Tab, Tree | None]:
            if settle:
                await self.window.settler.wait(self.window.current, settle_timeout)
            elif snapshot is False:
                await tab.read_title()
            while True:
                tab = await self.window.current()
                try:
                    return tab, None if snapshot is False else await self.take_snapshot(tab)
                except pw.Error:
                    if not tab.page.is_closed():  # as a popup does when its work is done
                        raise

        try:
            tab, tree = await self.run(look, timeout)
        except DialogOpen:
            return self.state(await self.current(), None)
        return (
            await self._tell(tab, tree, bool(snapshot), scrolls) if tree else self.state(tab, None)
        )

    async def _tell(self, tab: Tab, tree: Tree, whole: bool, scrolls: bool) -> PageState:
        tab.snapshot = tree.text
        scrolls |= tab.page.url != self._last_url  # as after a link within the page
        self._last_url = tab.page.url
        reader, max_chars = self._reader, self.window.settings.result_chars
        if not whole and reader and reader.tree.document == tree.document:
            size = len(tree.text) + len(reader.tree.text)
            changes = await off_loop_if_long(size, lambda: reader.catch_up(tree, reveal=scrolls))
            if len(changes) <= max_chars:
                return replace(self.state(tab, None), changes=changes)
        self._reader = Reader(tree)
        if whole or len(tree.text) <= min(SHORT_PAGE_CHARS, max_chars):
            return self.state(tab, 0)
        return await self.viewport(tab, tree)

    async def take_snapshot(self, tab: Tab, *, verbose: bool = False, marked: bool = False) -> Tree:
        tree = await take_snapshot(tab, self.refs, verbose=verbose, marked=marked)
        self.window.chromium.relayed_bytes += len(tree.text)
        return tree

    def note_glance(self, tree: Tree) -> None:
        """Note that the caller saw part of a tree. If that is its first, changes start here."""
        if not self._reader or self._reader.tree.document != tree.document:
            self._reader = Reader(tree)

    async def viewport(self, tab: Tab, tree: Tree) -> PageState:
        """Describe a tab, with the part of its tree that is in view."""
        tab.snapshot, max_chars = tree.text, self.window.settings.result_chars
        text, next_offset = await off_loop_if_long(len(tree.text), lambda: tree.viewport(max_chars))
        state = self.state(tab, None)
        return replace(state, snapshot=text, truncated=bool(next_offset), next_offset=next_offset)

    def state(self, tab: Tab, offset: int | None) -> PageState:
        """Describe a tab, with its last snapshot from `offset` on."""
        window = self.window
        part = None
        if offset is not None:
            part = part_of(tab.snapshot or "", offset, window.settings.result_chars)
        return PageState(
            url=window.site.display_url(tab.page.url),
            title=tab.title,
            tab=tab.id,
            snapshot=part.text if part else None,
            truncated=bool(part and part.next_offset),
            next_offset=part.next_offset if part else None,
            events=window.events.take(),
            status=tab.status,
            loading=tab.loading,
            dialog=window.dialogs.first(),
        )

    async def current(self) -> Tab:
        """The active tab. Raises ToolError if Chromium crashes while one is being opened."""
        try:
            return await self.window.current()
        except pw.Error:
            await self.window.chromium.check()
            raise self._crash() from None

    def _crash(self) -> ToolError:
        limit = self.window.chromium.limit or self.window.crash_limit
        return OverLimit(f"{_CRASHED} {limit}") if limit else ToolError(_CRASHED)

    async def dismiss_dialog(self) -> None:
        """Dismiss an open dialog before a navigation. Replace a tab that at once opens another."""
        if self.window.dialogs.waiting:
            await self.window.dialogs.answer(accept=False)
            with suppress(DialogOpen):
                await self.run(Tab.read_title)
        for page in {dialog.page for dialog in self.window.dialogs.waiting if dialog.page}:
            with suppress(pw.Error):
                await page.close()
            if self.window.active:  # or `current` will open one
                await self.run(lambda _: self.window.new_tab())
