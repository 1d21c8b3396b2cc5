"""Where a session's connections lead, and the log of its requests."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from anyio.abc import ByteStream

from sandbox.boxes.errors import BoxError
from sandbox.server.backends import Box, ToolError
from sandbox.server.backends.resources.browser.network.localhost_guard import (
    REFUSAL,
    LocalhostGuard,
)
from sandbox.server.backends.resources.browser.network.urls import is_in_box
from sandbox.server.backends.resources.browser.network.workspace_site import WorkspaceSite
from sandbox.server.backends.resources.browser.page.tab import clean
from sandbox.server.backends.resources.browser.types import Exchange

if TYPE_CHECKING:
    from playwright.async_api import BrowserContext, Request, Response

MAX_LOGGED = 300


class Router:
    def __init__(self, box: Box, site: WorkspaceSite) -> None:
        self._box = box
        self._site = site
        self._guard = LocalhostGuard()
        self.log: dict[Request, Exchange] = {}
        # Of a refused tunnel Chromium tells only that it failed, so the causes are kept here.
        self._refusals: dict[tuple[str, int], ToolError] = {}

    def listen(self, context: BrowserContext) -> None:
        context.on("request", self._on_request)
        context.on("response", self._on_response)
        context.on("requestfailed", self._on_failure)

    async def connect(self, host: str, port: int) -> ByteStream:
        try:
            stream = await self._open_connection(host, port)
        except ToolError as error:
            self._refusals[host, port] = error
            _trim(self._refusals)
            raise
        self._refusals.pop((host, port), None)
        return stream

    def refusal(self, url: str) -> ToolError | None:
        """Why the last connection to this URL's server was not made, if it wasn't."""
        try:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            return None
        return self._refusals.get((parts.hostname or "", port))

    async def _open_connection(self, host: str, port: int) -> ByteStream:
        if (host, port) == (self._site.host, 80):
            return self._site.connect()
        if not is_in_box(host):
            self._guard.has_visited_other_sites = True
            return await self._box.egress.connect(host, port)
        try:
            return self._guard.guard(await self._box.connect(port))
        except BoxError as error:
            raise ToolError(
                f"Could not connect to port {port} in the session's box: {error}. "
                "Start the server there, and wait until it listens."
            ) from None

    def _on_request(self, request: Request) -> None:
        self._guard.note(request)
        method = clean(request.method, 20)
        self.log[request] = Exchange(
            method, self._site.display_url(request.url), request.resource_type
        )
        _trim(self.log)

    def _on_response(self, response: Response) -> None:
        was_refused = self._guard.forget(response.request)
        if exchange := self.log.get(response.request):
            exchange.status = response.status
            if was_refused:
                exchange.error = REFUSAL
            elif response.status >= 400 and (refusal := self.refusal(response.url)):
                exchange.error = str(refusal)

    def _on_failure(self, request: Request) -> None:
        was_refused = self._guard.forget(request)
        if exchange := self.log.get(request):
            cause = REFUSAL if was_refused else self.refusal(request.url) or request.failure
            exchange.error = str(cause)


def _trim(entries: dict[Any, Any]) -> None:
    if len(entries) > MAX_LOGGED:
        del entries[next(iter(entries))]
