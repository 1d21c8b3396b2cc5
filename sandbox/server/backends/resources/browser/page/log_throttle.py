"""Limits how fast pages and their workers may log.

All sessions' console messages and uncaught errors pass through one driver, which a loop would clog.

Workers are reached through DevTools' deprecated nested sessions (`flatten: false`), which nothing
else here uses. A Chromium without them still works: its workers' logs are then not throttled, and
only the driver guard limits them.
"""

from __future__ import annotations

import json
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from sandbox.server.backends.resources.browser import playwright_api as pw

#: Runs first in each document and worker. The console's trap is chosen by a getter, so messages
#: keep their place in the source.
THROTTLE_LOG = """(() => {
  const BURST = 500, PER_SECOND = 100, now = Date.now, drop = () => {};
  let left = BURST, last = now();
  function allowed() {
    const time = now();
    left = Math.min(BURST, left + Math.max(0, time - last) * PER_SECOND / 1000);
    last = time;
    return left >= 1 && left--;
  }
  const ration = {get apply() { return allowed() ? undefined : drop }};
  for (const [name, method] of Object.entries(console))
    if (typeof method === "function" && name !== "createTask")
      console[name] = new Proxy(method, ration);
  for (const type of ["error", "unhandledrejection"])
    globalThis.addEventListener?.(type, event => allowed() || event.preventDefault());
})()"""

_REPORT_CHILDREN = {"autoAttach": True, "waitForDebuggerOnStart": False, "flatten": False}
_ids = count()


async def throttle_workers(devtools: pw.CDPSession) -> None:
    """Run RATION_LOG in each of a tab's workers, which init scripts don't reach.

    Playwright can't address a session that it didn't open, so ours are nested in the tab's. A
    `path` is the ids of those around a worker's, outermost first, and then its own.
    """

    async def send(path: list[str], method: str, params: dict[str, Any]) -> None:
        for session in reversed(path):
            message = json.dumps({"id": next(_ids), "method": method, "params": params})
            method, params = (
                "Target.sendMessageToTarget",
                {"sessionId": session, "message": message},
            )
        with suppress(pw.Error):  # the worker has ended, or Chromium no longer has the command
            await devtools.send(method, params)

    async def on_event(path: list[str], event: str | None, params: dict[str, Any]) -> None:
        if event == "Target.attachedToTarget":
            child = [*path, params["sessionId"]]
            if params["targetInfo"]["type"] in ("worker", "service_worker"):
                # One that is already in a loop would run no script of ours unless paused.
                await send(child, "Debugger.enable", {})
                await send(child, "Debugger.pause", {})
            await send(child, "Target.setAutoAttach", _REPORT_CHILDREN)
        elif event == "Target.receivedMessageFromTarget":
            inner = json.loads(params["message"])
            await on_event([*path, params["sessionId"]], inner.get("method"), inner.get("params"))
        elif event == "Debugger.paused":
            await send(path, "Runtime.evaluate", {"expression": THROTTLE_LOG})
            await send(path, "Debugger.disable", {})

    for event in ("Target.attachedToTarget", "Target.receivedMessageFromTarget"):
        devtools.on(event, partial(on_event, [], event))
    await send([], "Target.setAutoAttach", _REPORT_CHILDREN)
