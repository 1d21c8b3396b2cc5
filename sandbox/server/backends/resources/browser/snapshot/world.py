"""Our script in each document. It runs in a world of its own, which the page's scripts can't touch.

It takes snapshots, and so alone knows which element a ref means. The source is in_page/*.js.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.server.backends import ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.scripts import AIMING, EDITORS, read_scripts
from sandbox.server.backends.resources.browser.page.tab import Tab

_SOURCE = read_scripts(
    Path(__file__).parent / "in_page",
    *("display", "roles", "names", "pointing", "tree", "lines", "marks", "snapshot", "direct"),
)
# It is cached under a symbol, as an element with the right id could shadow any global name.
_INSTALL = f"""void (globalThis[Symbol.for("snapshot")] ??= (() => {{
{EDITORS}{AIMING}{_SOURCE}
return {{snapshot, endGuard, ...DIRECT}} }})())"""
_CALL = '(name, request) => globalThis[Symbol.for("snapshot")]?.[name](request)'
_INSTALL_AND_CALL = f"(name, request) => ({_INSTALL}, ({_CALL})(name, request))"
_WORLD = "snapshot"


async def call_script(
    tab: Tab, devtools: pw.CDPSession, frame_id: str, name: str, request: object
) -> Any:
    """Call one of the script's functions in a frame. Raises ToolError if that throws."""

    async def call(function: str, world: int) -> Any:
        answer = await devtools.send(
            "Runtime.callFunctionOn",
            {
                "functionDeclaration": function,
                "executionContextId": world,
                "arguments": [{"value": name}, {"value": request}],
                "awaitPromise": True,
                "serializationOptions": {"serialization": "deep"},  # which names a window's frame
            },
        )
        return None if answer["result"]["type"] == "undefined" else answer

    is_main, documents = frame_id == tab.main_frame_id, tab.documents
    if is_main and (world := tab.world):
        with suppress(pw.Error):  # the document has gone
            # After a navigation, the number may be that of a world in another process.
            if (answer := await call(_CALL, world)) and tab.world == world:
                return _value_of(answer)
    if not tab.installs_script:
        # The source is long, so Chromium is to keep it for the tab's later documents.
        tab.installs_script = True
        script = {"source": _INSTALL, "worldName": _WORLD}
        await tab.devtools.send("Page.addScriptToEvaluateOnNewDocument", script)
    made = await devtools.send(
        "Page.createIsolatedWorld", {"frameId": frame_id, "worldName": _WORLD}
    )
    world = made["executionContextId"]
    answer = await call(_CALL, world) or await call(_INSTALL_AND_CALL, world)
    if is_main and tab.documents == documents:
        tab.world = world
    return _value_of(answer)


def _value_of(answer: dict[str, Any]) -> Any:
    if "exceptionDetails" in answer:
        raise ToolError(
            f"The snapshot failed: {answer['result'].get('description', '')[:300]}\n"
            "Pass snapshot: false, and use browser:read or browser:screenshot."
        )
    return _plain(answer["result"]["deepSerializedValue"])


def _plain(serialized: dict[str, Any]) -> Any:
    value = serialized.get("value")
    return list(map(_plain, value)) if isinstance(value, list) else value
