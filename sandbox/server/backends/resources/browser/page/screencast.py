"""Live pictures of the active tab."""

from __future__ import annotations

import base64
from contextlib import suppress
from typing import Any

import anyio

from sandbox.content.images import fit_image
from sandbox.server.backends import Emit
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.types import LiveFrame

MAX_WATCHERS = 8
_DETACH_TIMEOUT = 2
_RETRY_DELAY = 0.1


class Screencast:
    """Streams JPEG frames of whichever tab is active to one watcher.

    Chromium sends a frame when the page paints, and the next only once that is acknowledged.
    """

    def __init__(self, actions: Actions, emit: Emit, fps: float, quality: int) -> None:
        self._actions = actions
        self._emit = emit
        self._interval = 1 / fps
        self._quality = quality

    async def run(self) -> None:
        window = self._actions.window

        async def cancel_when_inactive(tab: Tab, scope: anyio.CancelScope) -> None:
            while window.active is tab and window.browser.is_open:
                await window.changed.wait()
            scope.cancel()

        while True:
            tab = await self._actions.current()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_when_inactive, tab, tasks.cancel_scope)
                with suppress(pw.Error):  # the tab is closing, or between two documents
                    await self._show(tab)
                await anyio.sleep(_RETRY_DELAY)
                tasks.cancel_scope.cancel()

    async def _show(self, tab: Tab) -> None:
        waiting: list[dict[str, Any]] = []
        arrived = anyio.Event()

        def receive(frame: dict[str, Any]) -> None:
            self._actions.window.chromium.relayed_bytes += len(frame["data"])
            waiting.append(frame)
            arrived.set()

        devtools = await tab.page.context.new_cdp_session(tab.page)
        try:
            devtools.on("Page.screencastFrame", receive)
            # Without sendLastFrame, a paint that came while we held back would never be sent.
            pace = {"maxFramesInFlight": 1, "sendLastFrame": True}
            await devtools.send(
                "Page.startScreencast", {"format": "jpeg", "quality": self._quality} | pace
            )
            last_sent, due = None, 0.0
            while True:
                await arrived.wait()
                await anyio.sleep_until(due)
                frames, arrived = waiting.copy(), anyio.Event()
                waiting.clear()
                due = max(due + self._interval, anyio.current_time() + self._interval / 2)
                for frame in frames:
                    await devtools.send(
                        "Page.screencastFrameAck", {"sessionId": frame["sessionId"]}
                    )
                if (newest := frames[-1]["data"]) != last_sent:
                    last_sent = newest
                    await self._send(tab, base64.b64decode(newest))
        finally:
            with anyio.move_on_after(_DETACH_TIMEOUT, shield=True), suppress(pw.Error):
                await devtools.detach()

    async def _send(self, tab: Tab, jpeg: bytes) -> None:
        image = await fit_image(jpeg, self._emit.max_frame)
        url = self._actions.window.site.display_url(tab.page.url)
        await self._emit(
            "image", LiveFrame(image.mime, image.width, image.height, image.data, tab.id, url)
        )
