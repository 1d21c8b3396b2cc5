"""What a checkpoint keeps of a browser: its cookies and storage, and the addresses of its tabs."""

import json
from contextlib import suppress
from urllib.parse import urlsplit

import anyio
from msgspec import Struct

from sandbox.server.backends import Box, BoxError, TimedOut, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.network.urls import is_in_box
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.errors import explain
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.settings import BrowserOptions
from sandbox.server.backends.resources.browser.snapshot.refs import Refs

#: Seconds for a page to tell its session storage, and for the tabs to load again.
_READ_TIMEOUT, _LOAD_TIMEOUT = 3, 15
#: Seconds for a restarted server in the box to listen, and how often it is tried.
_SERVER_TIMEOUT, _POLL_INTERVAL = 5, 0.05
_REOPENED = ("http:", "https:", "data:")

# A `data:` page has no storage, and throws.
_READ_SESSION_STORAGE = """(() => {
    try {
        const keys = Array.from({length: sessionStorage.length}, (_, n) => sessionStorage.key(n));
        return JSON.stringify(keys.map((key) => [key, sessionStorage.getItem(key)]));
    } catch { return "[]"; }
})()"""
_FILL_SESSION_STORAGE = """if (window === top && location.origin === new URL(%s).origin)
    for (const [key, value] of JSON.parse(%s)) sessionStorage.setItem(key, value);"""


class SavedTab(Struct):
    id: int
    url: str
    #: Pairs of a key and a value, as JSON.
    session_storage: str


class SavedBrowser(Struct):
    #: Playwright's storage state, as JSON. It stays text, as pages may store lone surrogates.
    storage: str
    tabs: list[SavedTab]
    active_tab: int
    last_tab_id: int
    issued_refs: int
    #: The name under which the workspace's files were served, if any were.
    workspace_host: str | None
    #: As browser:configure left them. Without them, those of `session:open` hold.
    options: BrowserOptions | None = None


async def save(actions: Actions, not_saved: list[str]) -> SavedBrowser:
    window = actions.window
    active = await actions.current()
    try:
        with anyio.fail_after(window.settings.default_timeout):
            storage = await active.page.context.storage_state(indexed_db=True)
    except pw.Error as error:
        raise explain(error) from None
    except TimeoutError:
        raise TimedOut("A page didn't answer. Close its tab, or answer its dialog.") from None
    tabs = []
    for tab in list(window.tabs.values()):
        entries = None
        if not any(dialog.page is tab.page for dialog in window.dialogs.waiting):
            with anyio.move_on_after(_READ_TIMEOUT):
                entries = await tab.evaluate(_READ_SESSION_STORAGE)
        if not isinstance(entries, str):
            not_saved.append(f"the session storage of tab {tab.id}, whose page didn't answer")
        url = tab.page.url if tab.page.url.startswith(_REOPENED) else "about:blank"
        tabs.append(SavedTab(tab.id, url, entries if isinstance(entries, str) else "[]"))
    if any(tab.url != "about:blank" for tab in tabs):
        not_saved.append("what pages hold in memory, such as forms: tabs will load again")
    if window.credentials:
        not_saved.append("its HTTP credentials")
    return SavedBrowser(
        storage=await anyio.to_thread.run_sync(json.dumps, storage),
        tabs=tabs,
        active_tab=active.id,
        last_tab_id=window.last_tab_id,
        issued_refs=actions.refs.issued,
        workspace_host=window.site.host if window.site.is_published else None,
        options=window.options,
    )


async def restore(actions: Actions, saved: SavedBrowser, box: Box) -> None:
    """Give a new browser a saved one's state. A page that no longer loads fails only its tab."""
    window = actions.window
    if saved.options and saved.options != window.options:
        await window.restart(saved.options, None)
    actions.refs = Refs(saved.issued_refs)
    if saved.workspace_host:
        await window.site.publish_as(saved.workspace_host)
    storage = await anyio.to_thread.run_sync(json.loads, saved.storage)
    await actions.run(lambda tab: tab.page.context.set_storage_state(storage))
    tabs = [await actions.current()]
    for _ in saved.tabs[1 : window.settings.max_tabs]:
        tabs.append(await actions.run(lambda _: window.new_tab()))
    for tab, old in zip(tabs, saved.tabs, strict=False):
        tab.id = old.id
    window.tabs, window.last_tab_id = {tab.id: tab for tab in tabs}, saved.last_tab_id
    window.events.take()  # they name the tabs by other ids
    with anyio.move_on_after(_LOAD_TIMEOUT):
        async with anyio.create_task_group() as tasks:
            for tab, old in zip(tabs, saved.tabs, strict=False):
                if old.url != "about:blank":
                    tasks.start_soon(_reopen, actions, tab, old, box)
    if not window.dialogs.waiting:
        window.activate(window.tabs.get(saved.active_tab, window.active))


async def _reopen(actions: Actions, tab: Tab, saved: SavedTab, box: Box) -> None:
    address = urlsplit(saved.url)
    if is_in_box(address.hostname or "") and address.hostname != actions.window.site.host:
        await _wait_for_server(box, address.port or (443 if address.scheme == "https" else 80))
    source = _FILL_SESSION_STORAGE % (json.dumps(saved.url), json.dumps(saved.session_storage))
    with suppress(pw.Error):
        script = await tab.devtools.send(
            "Page.addScriptToEvaluateOnNewDocument", {"source": source}
        )
        try:
            await tab.page.goto(saved.url, wait_until="commit")
            await tab.evaluate("0")  # by now the script has run
        finally:
            with anyio.move_on_after(_READ_TIMEOUT, shield=True):
                await tab.devtools.send("Page.removeScriptToEvaluateOnNewDocument", script)
        await tab.page.wait_for_load_state()


async def _wait_for_server(box: Box, port: int) -> None:
    with anyio.move_on_after(_SERVER_TIMEOUT), suppress(ToolError):
        while True:
            with suppress(BoxError), await box.connect(port):
                return
            await anyio.sleep(_POLL_INTERVAL)
