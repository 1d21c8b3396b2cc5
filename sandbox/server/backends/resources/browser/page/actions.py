"""What every call on a page goes through: a deadline, dialogs, crashes, and its result."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio

from sandbox.content.text import part_of
from sandbox.server.backends import OverLimit, TimedOut, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.dialogs import DialogOpen
from sandbox.server.backends.resources.browser.page.errors import explain
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.page.tabs import Window
from sandbox.server.backends.resources.browser.snapshot.capture import take_snapshot
from sandbox.server.backends.resources.browser.snapshot.refs import Refs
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
        snapshot: bool,
        timeout: float | None = None,
    ) -> PageState:
        """Run an action, wait for the loads and requests that it starts, and describe the page."""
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
        return await self.report(snapshot, timeout, settle=True)

    async def report(
        self, snapshot: bool, timeout: float | None = None, *, settle: bool = False
    ) -> PageState:
        """Describe the active tab. With `settle`, first wait for what the last action started."""
        settle_timeout = min(_SETTLE_TIMEOUT, (timeout or _SETTLE_TIMEOUT * 2) / 2)

        async def look(tab: Tab) -> Tab:
            if settle:
                await self.window.settler.wait(self.window.current, settle_timeout)
            else:
                await tab.read_title()
            while True:
                tab = await self.window.current()
                try:
                    if snapshot:
                        tab.snapshot = await take_snapshot(tab, self.refs)
                        self.window.chromium.relayed_bytes += len(tab.snapshot)
                    return tab
                except pw.Error:
                    if not tab.page.is_closed():  # as a popup does when its work is done
                        raise

        try:
            return self.state(await self.run(look, timeout), 0 if snapshot else None)
        except DialogOpen:
            return self.state(await self.current(), None)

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
