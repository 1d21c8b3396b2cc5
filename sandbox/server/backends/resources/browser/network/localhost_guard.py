"""Keeps other sites' pages from the servers in the box, which trust whoever can reach them.

Chromium does as much on a desktop, as Local Network Access, but not for what goes through a proxy.
"""

from __future__ import annotations

from contextlib import suppress
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary, WeakSet

import anyio
import h11

from sandbox.concurrency.notifier import Notifier
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.network.urls import is_in_box

REFUSAL = "Only pages from localhost or the workspace may send requests to localhost."
#: Seconds for Playwright to report a request that has reached the proxy.
_REPORT_TIMEOUT = 5


class LocalhostGuard:
    """Decides which requests may reach the box, from their headers and Playwright's reports."""

    def __init__(self) -> None:
        #: Until the session has been to another site, all its pages are its own.
        self.has_visited_other_sites = False
        #: The requests to the box that are under way, and whether its own pages made them.
        self._is_own: WeakKeyDictionary[pw.Request, bool] = WeakKeyDictionary()
        self._reported = Notifier()
        self._refused: WeakSet[pw.Request] = WeakSet()

    def note(self, request: pw.Request) -> None:
        """Record which frame made a request that Playwright has reported."""
        if request.url.startswith(("http:", "https:")) and _is_local(request.url):
            self._is_own[request] = is_navigation = request.is_navigation_request()
            with suppress(pw.Error):  # a service worker's has no frame, nor has a popup's first
                frame = request.frame
                requester = frame.parent_frame if is_navigation else frame
                self._is_own[request] = requester is None or _is_own(requester)
            self._reported.notify()

    def forget(self, request: pw.Request) -> bool:
        """Drop a finished request. Return whether it was refused."""
        self._is_own.pop(request, None)
        return request in self._refused

    async def allows(self, head: h11.Request) -> bool:
        """Whether a request that has reached the proxy may go on to the box."""
        headers = dict(head.headers)  # no script can forge those that are read here
        sender = headers.get(b"origin") or headers.get(b"referer", b"")
        if (
            not self.has_visited_other_sites
            or headers.get(b"sec-fetch-site") == b"same-origin"
            or headers.get(b"sec-fetch-dest") == b"document"  # as when a login leads back
            or _is_local(sender.decode("latin-1"))
        ):
            return True
        if b"upgrade" in headers:
            return False
        # Pages may withhold their address, as the workspace's do, but Playwright knows them.
        url = head.target.decode("latin-1")
        with anyio.move_on_after(_REPORT_TIMEOUT):
            while not (matching := [request for request in self._is_own if request.url == url]):
                await self._reported.wait()
            if all(self._is_own[request] for request in matching):
                return True
            self._refused.update(matching)
        return False


def _is_local(url: str) -> bool:
    with suppress(ValueError):
        return is_in_box(urlsplit(url).hostname or "")
    return False


def _is_own(frame: pw.Frame) -> bool:
    """Whether a frame and all its ancestors came from the box or from the caller."""
    if frame.parent_frame:
        is_inline = frame.url.startswith(("about:", "data:"))
        return (is_inline or _is_local(frame.url)) and _is_own(frame.parent_frame)
    # Any page can open a blank tab and script it, but only the caller can open `data:`.
    return frame.url.startswith("data:") or _is_local(frame.url)
