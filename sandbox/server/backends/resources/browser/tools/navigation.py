"""The tools that open pages, move through history, manage tabs and wait."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

import anyio
from msgspec import Meta

from sandbox.server.backends import InvalidParams, TimedOut, Timeout, ToolError, tool
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.network.urls import complete
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.errors import Cause, explain, network_error
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.types import PageState, Selector, TabInfo, Tabs

Url = Annotated[str, Meta(min_length=1, max_length=2_000_000)]

_POLL_INTERVAL = 0.05
_FRAME_TIMEOUT = 2
_UNTRUSTED = (
    " If this is a test server's own certificate, pass browser:configure `ignore_https_errors`."
)


class NavigationTools:
    @tool("browser:navigate")
    async def navigate(
        self,
        url: Url,
        snapshot: bool | None = None,
        timeout: Timeout | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Open a URL in the active tab, and return the page's tree: of a long one, what is in view.

        `localhost` is your own machine. The tree marks elements like `[ref=e12]`, for the other
        browser tools. Those return only its `changes`, until a new page opens.

        Args:
            url: Or the path of a file in the workspace.
            snapshot: True for the whole tree, false for none.
            timeout: In seconds, by default 30.
        """
        actions: Actions = session_info["actions"]
        url = complete(url)

        async def go(tab: Tab) -> pw.Response | None:
            address = url
            if url.lower().startswith("file:"):
                address = await actions.window.site.publish(url)
            response = await tab.page.goto(address, wait_until="commit")
            if address is not url and response and not response.ok:
                raise ToolError(await response.text())
            return response

        return await _navigate(actions, go, snapshot, timeout)

    @tool("browser:back")
    async def back(
        self, snapshot: bool | None = None, *, session_info: dict[str, Any]
    ) -> PageState:
        """Go back one page.

        Args:
            snapshot: True for the whole tree, false for none.
        """
        actions = session_info["actions"]
        return await _navigate(actions, lambda tab: tab.page.go_back(wait_until="commit"), snapshot)

    @tool("browser:forward")
    async def forward(
        self, snapshot: bool | None = None, *, session_info: dict[str, Any]
    ) -> PageState:
        """Go forward one page.

        Args:
            snapshot: True for the whole tree, false for none.
        """
        actions = session_info["actions"]
        return await _navigate(
            actions, lambda tab: tab.page.go_forward(wait_until="commit"), snapshot
        )

    @tool("browser:reload")
    async def reload(
        self, snapshot: bool | None = None, *, session_info: dict[str, Any]
    ) -> PageState:
        """Load the page again.

        Args:
            snapshot: True for the whole tree, false for none.
        """
        actions = session_info["actions"]
        return await _navigate(actions, lambda tab: tab.page.reload(wait_until="commit"), snapshot)

    @tool("browser:wait", read_only=True)
    async def wait(
        self,
        text: Selector | None = None,
        selector: Selector | None = None,
        gone: bool = False,
        timeout: Timeout | None = None,
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Wait until some text or an element is visible.

        Args:
            text: In upper or lower case.
            selector: A CSS or Playwright selector, in place of `text`.
            gone: Wait until it is no longer visible.
            timeout: In seconds, by default 30.
            snapshot: True for the whole tree, false for none.
        """
        actions: Actions = session_info["actions"]
        if (text is None) == (selector is None):
            raise InvalidParams("Pass either `text` or `selector`.")
        timeout = timeout or actions.window.settings.default_timeout

        async def shows(frame: pw.Frame) -> bool:
            matches = frame.get_by_text(text) if text else frame.locator(selector or "")
            with anyio.move_on_after(_FRAME_TIMEOUT if frame.parent_frame else None):
                try:
                    return await matches.filter(visible=True).count() > 0
                except pw.Error:
                    if not frame.parent_frame:
                        raise
            return False

        async def poll(_: Tab) -> None:
            with anyio.move_on_after(timeout):
                while True:
                    # A person's login may go on in another tab, or in a popup that closes.
                    page = (await actions.window.current()).page
                    try:
                        if gone != any([await shows(frame) for frame in page.frames if frame.url]):
                            return
                    except pw.Error as error:  # or else the page has left or closed
                        if isinstance(explain(error), InvalidParams):
                            raise
                    await anyio.sleep(_POLL_INTERVAL)
            outcome = "was still visible after" if gone else "did not appear in"
            raise TimedOut(f"{(text or selector)!r:.200} {outcome} {timeout:g} s.")

        return await actions.act(poll, snapshot, timeout + _FRAME_TIMEOUT)

    @tool("browser:tabs", read_only=True)
    async def tabs(self, *, session_info: dict[str, Any]) -> Tabs:
        """List the open tabs. Other tools work on the active one."""
        actions: Actions = session_info["actions"]
        window = actions.window
        await actions.current()
        for tab in list(window.tabs.values()):
            await tab.look_up_title()
        return Tabs(
            [
                TabInfo(
                    tab.id, window.site.display_url(tab.page.url), tab.title, tab is window.active
                )
                for tab in window.tabs.values()
            ]
        )

    @tool("browser:new_tab")
    async def new_tab(
        self,
        url: Url = "about:blank",
        snapshot: bool | None = None,
        *,
        session_info: dict[str, Any],
    ) -> PageState:
        """Open a tab and make it the active one.

        Args:
            url: Or the path of a file in the workspace.
            snapshot: True for the whole tree, false for none.
        """
        actions: Actions = session_info["actions"]
        url = complete(url)
        await actions.run(lambda _: actions.window.new_tab())
        return await self.navigate(url, snapshot, session_info=session_info)

    @tool("browser:switch_tab")
    async def switch_tab(
        self, tab: int, snapshot: bool | None = None, *, session_info: dict[str, Any]
    ) -> PageState:
        """Make another tab the active one.

        Args:
            tab: Its id, from browser:tabs.
            snapshot: True for the whole tree, false for none.
        """
        actions: Actions = session_info["actions"]
        actions.window.dialogs.require_none()
        actions.window.activate(await _find_tab(actions, tab))
        actions.start_afresh()
        return await actions.report(snapshot)

    @tool("browser:close_tab")
    async def close_tab(
        self, tab: int | None = None, snapshot: bool | None = None, *, session_info: dict[str, Any]
    ) -> PageState:
        """Close a tab, and return the one that is then active.

        Args:
            tab: By default the active one.
            snapshot: True for the whole tree, false for none.
        """
        actions: Actions = session_info["actions"]
        page = (await _find_tab(actions, tab)).page
        with suppress(pw.Error):  # it has gone already
            await page.close()
        return await actions.report(snapshot)


async def _find_tab(actions: Actions, id: int | None) -> Tab:
    active, tabs = await actions.current(), actions.window.tabs
    if tab := active if id is None else tabs.get(id):
        return tab
    raise InvalidParams(f"There is no tab {id}. The tabs are {', '.join(map(str, tabs))}.")


async def _navigate(
    actions: Actions,
    go: Callable[[Tab], Awaitable[pw.Response | None]],
    snapshot: bool | None,
    timeout: float | None = None,
) -> PageState:
    """Run a navigation, dismissing any dialog first. If the proxy refused it, raise the reason."""
    window = actions.window

    async def navigate(tab: Tab) -> None:
        await tab.interrupt()  # a stuck page would block the navigation
        window.last_requested = ""
        try:
            response = await go(tab)
        except pw.Error as error:
            if Cause.DOWNLOAD_STARTED.matches(error):
                return window.settler.expect_download()
            if Cause.REDIRECTED_BY_PAGE.matches(error):
                return None
            if not (code := network_error(error)):
                raise
            error_page_due = anyio.current_time() + _FRAME_TIMEOUT
            await window.settler.loads.wait(error_page_due)
            advice = _UNTRUSTED if "ERR_CERT" in code else ""
            url = window.site.display_url(window.last_requested)
            raise window.router.refusal(window.last_requested) or ToolError(
                f"Could not open {url}: {code}.{advice}"
            ) from None
        if response and not response.ok and (refusal := window.router.refusal(response.url)):
            raise refusal
        return None

    await actions.dismiss_dialog()
    actions.start_afresh()
    return await actions.act(navigate, snapshot, timeout)
