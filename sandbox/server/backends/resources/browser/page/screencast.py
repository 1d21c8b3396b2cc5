"""Live pictures of the active tab, for `browser:watch`.

Chromium sends a frame when the page paints, and the next only once that is acknowledged.
"""

import base64
from contextlib import suppress
from typing import Any

import anyio

from sandbox.content.images import fit_image
from sandbox.server.backends import Emit
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.page.actions import Actions
from sandbox.server.backends.resources.browser.page.tab import Tab
from sandbox.server.backends.resources.browser.page.tabs import Window
from sandbox.server.backends.resources.browser.types import LiveFrame

MAX_WATCHERS = 8
_DETACH_TIMEOUT = 2
_RETRY_DELAY = 0.1


async def stream_frames(actions: Actions, emit: Emit, fps: float, quality: int) -> None:
    """Emit JPEG frames of whichever tab is active, until cancelled."""
    window = actions.window

    async def cancel_when_inactive(tab: Tab, scope: anyio.CancelScope) -> None:
        while window.active is tab and window.browser.is_open:
            await window.changed.wait()
        scope.cancel()

    while True:
        tab = await actions.current()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_when_inactive, tab, tasks.cancel_scope)
            with suppress(pw.Error):  # the tab is closing, or between two documents
                await _stream_tab(window, tab, emit, fps, quality)
            await anyio.sleep(_RETRY_DELAY)
            tasks.cancel_scope.cancel()


async def _stream_tab(window: Window, tab: Tab, emit: Emit, fps: float, quality: int) -> None:
    waiting: list[dict[str, Any]] = []
    arrived = anyio.Event()

    def receive(frame: dict[str, Any]) -> None:
        window.chromium.relayed_bytes += len(frame["data"])
        waiting.append(frame)
        arrived.set()

    devtools = await tab.page.context.new_cdp_session(tab.page)
    try:
        devtools.on("Page.screencastFrame", receive)
        # Without sendLastFrame, a paint that came while we held back would never be sent.
        pace = {"maxFramesInFlight": 1, "sendLastFrame": True}
        await devtools.send("Page.startScreencast", {"format": "jpeg", "quality": quality} | pace)
        last_sent, due = None, 0.0
        while True:
            await arrived.wait()
            await anyio.sleep_until(due)
            frames, arrived = waiting.copy(), anyio.Event()
            waiting.clear()
            due = max(due + 1 / fps, anyio.current_time() + 0.5 / fps)
            for frame in frames:
                await devtools.send("Page.screencastFrameAck", {"sessionId": frame["sessionId"]})
            if (newest := frames[-1]["data"]) != last_sent:
                last_sent = newest
                image = await fit_image(base64.b64decode(newest), emit.max_frame)
                url = window.site.display_url(tab.page.url)
                live = LiveFrame(image.mime, image.width, image.height, image.data, tab.id, url)
                await emit("image", live)
    finally:
        with anyio.move_on_after(_DETACH_TIMEOUT, shield=True), suppress(pw.Error):
            await devtools.detach()
