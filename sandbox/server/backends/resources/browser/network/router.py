"""Where a session's connections lead, and the log of its requests."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

import h11
from anyio.abc import ByteStream

from sandbox.net.egress import Destination, Response
from sandbox.net.egress.addresses import GATEWAY_HOST
from sandbox.server.backends import Box, BoxError, ToolError
from sandbox.server.backends.resources.browser import playwright_api as pw
from sandbox.server.backends.resources.browser.network.localhost_guard import (
    REFUSAL,
    LocalhostGuard,
)
from sandbox.server.backends.resources.browser.network.urls import is_in_box
from sandbox.server.backends.resources.browser.network.workspace_site import WorkspaceSite
from sandbox.server.backends.resources.browser.page.tab import clean
from sandbox.server.backends.resources.browser.types import Exchange

MAX_LOGGED = 300


class Router:
    """Sends each of a browser's requests to the workspace, the box or the outside network."""

    def __init__(self, box: Box, site: WorkspaceSite) -> None:
        self._box = box
        self._site = site
        self._guard = LocalhostGuard()
        self.log: dict[pw.Request, Exchange] = {}
        # Of a refused tunnel Chromium tells only that it failed, so the causes are kept here.
        self._refusals: dict[tuple[str, int], ToolError] = {}

    def listen(self, context: pw.BrowserContext) -> None:
        context.on("request", self._on_request)
        context.on("response", self._on_response)
        context.on("requestfailed", self._on_failure)

    async def route(self, destination: Destination, request: h11.Request) -> Response | None:
        """Answer the requests that go to no server: those for workspace files, and refused ones."""
        if destination == Destination(self._site.host, 80):
            return await self._site.serve(request)
        # The requests inside a tunnel to the box come here one by one.
        is_guarded = is_in_box(destination.host) and request.method != b"CONNECT"
        if is_guarded and not await self._guard.allows(request):
            return Response(403, REFUSAL.encode())
        return None

    async def connect(self, host: str, port: int) -> ByteStream:
        """Connect to a server, and remember the reason if that fails."""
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
        if not is_in_box(host):
            self._guard.has_visited_other_sites = True
            return await self._box.egress.connect(host, port)
        try:
            return await self._box.connect(port)
        except BoxError as error:
            cure = "Start the server there, and wait until it listens."
            if self._box.egress.opens_gateway_port(port):
                cure += f" The gateway's host is at {GATEWAY_HOST}:{port}."
            raise ToolError(
                f"Could not connect to port {port} in the session's box: {error}. {cure}"
            ) from None

    def _on_request(self, request: pw.Request) -> None:
        self._guard.note(request)
        method = clean(request.method, 20)
        self.log[request] = Exchange(
            method, self._site.display_url(request.url), request.resource_type
        )
        _trim(self.log)

    def _on_response(self, response: pw.Response) -> None:
        was_refused = self._guard.forget(response.request)
        if exchange := self.log.get(response.request):
            exchange.status = response.status
            if was_refused:
                exchange.error = REFUSAL
            elif response.status >= 400 and (refusal := self.refusal(response.url)):
                exchange.error = str(refusal)

    def _on_failure(self, request: pw.Request) -> None:
        was_refused = self._guard.forget(request)
        if exchange := self.log.get(request):
            cause = REFUSAL if was_refused else self.refusal(request.url) or request.failure
            exchange.error = str(cause)


def _trim(entries: dict[Any, Any]) -> None:
    if len(entries) > MAX_LOGGED:
        del entries[next(iter(entries))]
