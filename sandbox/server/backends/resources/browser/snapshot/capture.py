"""Takes a tab's accessibility tree: each document writes its own, and they are joined here.

The script is in_page/*.js. It runs in a world of its own, which the page's scripts can't touch.
Playwright's aria snapshot has the same format, but shows passwords and takes several times as long.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio

from sandbox.server.backends import OverLimit, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.scripts import SHOW_SAMPLE
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.snapshot.refs import FramePath, Refs, follow

MAX_SNAPSHOT_CHARS = 16_000_000
_FRAME_TIMEOUT = 3

_SOURCE = "".join(
    (Path(__file__).parent / "in_page" / f"{name}.js").read_text("utf-8")
    for name in ("display", "roles", "names", "tree", "yaml", "snapshot")
)
# It is cached under a symbol, as an element with the right id could shadow any global name.
_FUNCTION = f"""(...parameters) => (globalThis[Symbol.for("snapshot")] ??= (() => {{
{_SOURCE}
return snapshot }})())(...parameters)"""


async def take_snapshot(tab: Tab, refs: Refs) -> str:
    """Return a tab's tree as YAML. It is taken again if the document changes meanwhile."""
    outdated = False
    while True:
        documents, snapshot = tab.documents, _Snapshot(tab, refs)
        try:
            tree = await snapshot.read(tab.devtools, tab.main_frame_id, FramePath(tab.id), "")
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
            return tree.removeprefix("\n")
        outdated = True


async def warm_up(tab: Tab) -> None:
    """Do a blank tab's first layout and snapshot, which are slow, before anybody waits."""
    await tab.evaluate(SHOW_SAMPLE)
    await _run_script(tab.devtools, tab.main_frame_id, None, "", 0)
    await tab.evaluate("document.body = document.createElement('body')")


class _Snapshot:
    def __init__(self, tab: Tab, refs: Refs) -> None:
        self._tab = tab
        self._refs = refs
        #: The characters that are left for all documents. Negative once they have had too many.
        self.room = MAX_SNAPSHOT_CHARS

    async def read(
        self, devtools: pw.CDPSession, frame_id: str, path: FramePath, indent: str
    ) -> str:
        """A document's tree, with those of its iframes."""
        offered = self._refs.offer()
        answer = await _run_script(devtools, frame_id, offered, indent, self.room)
        if answer is None:
            self.room = -1
            return ""
        prefix, *pieces = answer
        self._refs.record(offered, prefix, path)
        texts = [piece if isinstance(piece, str) else "" for piece in pieces]
        self.room -= sum(map(len, texts))

        async def fill(index: int, ref: str, indent: str, window: dict[str, str]) -> None:
            inner = FramePath(path.tab, (*path.iframes, ref))
            texts[index] = await self._read_iframe(devtools, window["context"], inner, indent)

        async with anyio.create_task_group() as tasks:
            for index in range(1, len(pieces), 2):
                tasks.start_soon(fill, index, *pieces[index])
        return "".join(texts)

    async def _read_iframe(
        self, parent: pw.CDPSession, frame_id: str, path: FramePath, indent: str
    ) -> str:
        """An iframe's tree, which is empty if the iframe has gone or doesn't answer."""
        # A nested iframe gets less time, so that its parent doesn't time out with it.
        timeout = _FRAME_TIMEOUT * 0.75 ** (len(path.iframes) - 1)
        with anyio.move_on_after(timeout), suppress(pw.Error, ToolError):
            with suppress(pw.Error):
                devtools = self._tab.iframe_devtools.get(frame_id, parent)
                return await self.read(devtools, frame_id, path, indent)
            devtools = await self._attach(frame_id, path) or parent
            return await self.read(devtools, frame_id, path, indent)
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


async def _run_script(
    devtools: pw.CDPSession, frame_id: str, prefix: str | None, indent: str, max_chars: int
) -> Any:
    world = await devtools.send(
        "Page.createIsolatedWorld", {"frameId": frame_id, "worldName": "snapshot"}
    )
    answer = await devtools.send(
        "Runtime.callFunctionOn",
        {
            "functionDeclaration": _FUNCTION,
            "executionContextId": world["executionContextId"],
            "arguments": [{"value": argument} for argument in (prefix, indent, max_chars)],
            "serializationOptions": {"serialization": "deep"},  # which names a window's frame
        },
    )
    if "exceptionDetails" in answer:
        raise ToolError(
            f"The snapshot failed: {answer['result'].get('description', '')[:300]}\n"
            "Pass snapshot: false, and use browser:read or browser:screenshot."
        )
    return _plain(answer["result"]["deepSerializedValue"])


def _plain(serialized: dict[str, Any]) -> Any:
    value = serialized.get("value")
    return list(map(_plain, value)) if isinstance(value, list) else value
