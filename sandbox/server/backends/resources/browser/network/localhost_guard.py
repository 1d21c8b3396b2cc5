"""Keeps other sites' pages from the servers in the box, which trust whoever can reach them.

Chromium does as much on a desktop, as Local Network Access, but not for what goes through a proxy.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary, WeakSet

import anyio
import h11
from anyio.abc import ByteStream

from sandbox.concurrency.notifier import Notifier
from sandbox.net.egress.streams import MAX_HEAD_BYTES, STREAM_ERRORS
from sandbox.server.backends.resources.browser.network.urls import is_in_box

if TYPE_CHECKING:
    from playwright.async_api import Frame, Request

REFUSAL = "Only pages from localhost or the workspace may send requests to localhost."
_FORBIDDEN = (
    "HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nConnection: close\r\n"
    f"Content-Length: {len(REFUSAL)}\r\n\r\n{REFUSAL}"
).encode()
#: Seconds for Playwright to report a request that has reached the proxy.
_REPORT_TIMEOUT = 5


class LocalhostGuard:
    def __init__(self) -> None:
        #: Until the session has been to another site, all its pages are its own.
        self.has_visited_other_sites = False
        #: The requests to the box that are under way, and whether its own pages made them.
        self._is_own: WeakKeyDictionary[Request, bool] = WeakKeyDictionary()
        self._reported = Notifier()
        self._refused: WeakSet[Request] = WeakSet()

    def guard(self, server: ByteStream) -> ByteStream:
        return _Guarded(server, self._allows)

    def note(self, request: Request) -> None:
        from playwright.async_api import Error

        if request.url.startswith("http:") and _is_local(request.url):
            self._is_own[request] = is_navigation = request.is_navigation_request()
            with suppress(Error):  # a service worker's has no frame, nor has a popup's first
                frame = request.frame
                asker = frame.parent_frame if is_navigation else frame
                self._is_own[request] = asker is None or _is_own(asker)
            self._reported.notify()

    def forget(self, request: Request) -> bool:
        """It is over. Return whether it was refused."""
        self._is_own.pop(request, None)
        return request in self._refused

    async def _allows(self, head: h11.Request) -> bool:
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
        url = (b"http://" + headers.get(b"host", b"") + head.target).decode("latin-1")
        with anyio.move_on_after(_REPORT_TIMEOUT):
            while not (alike := [request for request in self._is_own if request.url == url]):
                await self._reported.wait()
            if all(self._is_own[request] for request in alike):
                return True
            self._refused.update(alike)
        return False


def _is_local(url: str) -> bool:
    with suppress(ValueError):
        return is_in_box(urlsplit(url).hostname or "")
    return False


def _is_own(frame: Frame) -> bool:
    if frame.parent_frame:
        is_inline = frame.url.startswith(("about:", "data:"))
        return (is_inline or _is_local(frame.url)) and _is_own(frame.parent_frame)
    # Any page can open a blank tab and script it, but only the caller can open `data:`.
    return frame.url.startswith("data:") or _is_local(frame.url)


class _Guarded(ByteStream):
    """A connection to a server, which no request reaches whole until it is admitted."""

    def __init__(
        self, server: ByteStream, admits: Callable[[h11.Request], Awaitable[bool]]
    ) -> None:
        self._server = server
        self._allows = admits
        self._http: h11.Connection | None = None
        self._is_tunnel = False
        self._startup_error: list[bytes] = []

    async def send(self, item: bytes) -> None:
        # TLS can't be read, but fails on its certificate unless the session has chosen otherwise.
        self._is_tunnel |= self._http is None and not item[:1].isalpha()
        if not self._is_tunnel and not await self._may_pass(item):
            self._startup_error = [_FORBIDDEN]
            await self._server.aclose()
            raise anyio.BrokenResourceError
        await self._server.send(item)

    async def _may_pass(self, data: bytes) -> bool:
        if self._http is None or self._http.their_state in (h11.DONE, h11.MUST_CLOSE):
            self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._http.receive_data(data)
        try:
            while isinstance(event := self._http.next_event(), h11.Event):
                if isinstance(event, h11.Request):
                    if not await self._allows(event):
                        return False
                    self._is_tunnel = b"upgrade" in dict(event.headers)
        except h11.RemoteProtocolError:
            return False
        return True

    async def receive(self, max_bytes: int = 65536) -> bytes:
        try:
            return await self._server.receive(max_bytes)
        except (anyio.EndOfStream, *STREAM_ERRORS):
            if self._startup_error:
                return self._startup_error.pop()
            raise

    async def send_eof(self) -> None:
        await self._server.send_eof()

    async def aclose(self) -> None:
        await self._server.aclose()
