"""Which addresses may be opened, and how the workspace's files get one.

Chromium never sees a `file:` URL. The workspace is a site, under a name that others can't guess.
"""

from __future__ import annotations

import errno
import mimetypes
import posixpath
import re
import secrets
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from sandbox.boxes.errors import BoxError
from sandbox.server.backends import Box, InvalidParams, NotPermitted, ToolError
from sandbox.server.backends.resources.browser.tab import clean

if TYPE_CHECKING:
    from playwright.async_api import BrowserContext, Request, Route

MAX_URL_CHARS = 2000
MAX_FILE_BYTES = 32 * 2**20

_BOX_HOSTS = re.compile(r"(.+\.)?localhost\.?|127\.0\.0\.1|0\.0\.0\.0|::1?")
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*):(?!\d+(?:[/?#]|$))", re.IGNORECASE)
# `/workspace/a.html`, `./a`, `dist/a.html` or `a.html`, but not `example.com/a.html`.
_PATH = re.compile(r"\.{0,2}/|(?!localhost/)[^./:]+/|[^/:]+\.(html?|svg)([?#]|$)")


def is_in_box(host: str) -> bool:
    return bool(_BOX_HOSTS.fullmatch(host))


def complete(address: str) -> str:
    """Give an address its scheme, and refuse one that could show the host's insides."""
    address = address.strip()
    try:
        if scheme := _SCHEME.match(address):
            if scheme[1].lower() not in ("http", "https", "file", "data") and (
                address != "about:blank"
            ):
                raise NotPermitted(
                    f"{scheme[0][:50]} addresses can't be opened. "
                    "Use http:, https:, data: or a file in the workspace."
                )
            urlsplit(address)
            return address
        if _PATH.match(address):
            return f"file://{address}" if address.startswith("/") else f"file:{address}"
        if host := urlsplit(f"//{address}").hostname:
            return f"{'http' if is_in_box(host) else 'https'}://{address}"
    except ValueError:
        pass
    raise InvalidParams(f"{address[:200]!r} is not a URL.")


class WorkspaceSite:
    def __init__(self, box: Box) -> None:
        self._box = box
        self._origin = f"http://workspace-{secrets.token_hex(12)}.localhost"
        self._root = ""
        self._served: BrowserContext | None = None

    def shown(self, url: str) -> str:
        """A URL as callers see it."""
        if url.startswith(self._origin):
            url = f"file://{quote(self._root)}{url.removeprefix(self._origin)}"
        return clean(url, MAX_URL_CHARS)

    async def publish(self, file_url: str, context: BrowserContext) -> str:
        """Return the address at which `context` finds a file."""
        parts = urlsplit(file_url)
        self._root = await self._box.workspace()
        path = posixpath.normpath(posixpath.join(self._root, unquote(parts.path)))
        if parts.netloc not in ("", "localhost") or not f"{path}/".startswith(f"{self._root}/"):
            raise NotPermitted(f"Only files under {self._root} can be opened. Copy it there.")
        if self._served is not context:  # not before: routing slows all of a context's requests
            await context.route(f"{self._origin}/**", self._serve)
            self._served = context
        inner = quote(path.removeprefix(self._root)) + "/" * parts.path.endswith("/")
        return self._origin + parts._replace(scheme="", netloc="", path=inner or "/").geturl()

    async def _serve(self, route: Route) -> None:
        from playwright.async_api import Error

        with suppress(Error):  # the page has gone
            await self._answer(route)

    async def _answer(self, route: Route) -> None:
        path = self._root + posixpath.normpath(unquote(urlsplit(route.request.url).path))
        if not self._may_see(route.request):
            return await route.abort("accessdenied")
        status = 200
        try:
            path, body = await self._read(path)
            kind = mimetypes.guess_type(path)[0] or "text/plain"
        except ToolError as error:
            status, body, kind = 404, str(error).encode(), "text/plain"
        if kind.startswith("text/") and _is_utf8(body):
            kind += "; charset=utf-8"
        headers = {"Content-Type": kind, "Referrer-Policy": "same-origin"}
        return await route.fulfill(status=status, headers=headers, body=body)

    def _may_see(self, request: Request) -> bool:
        """Other sites may not load or frame the files, even if they have learned the name."""
        from playwright.async_api import Error

        if request.headers.get("referer", "").startswith(f"{self._origin}/"):
            return True
        try:
            asker = request.frame.parent_frame if request.is_navigation_request() else request.frame
        except Error:  # a new tab's first page, or a service worker's request
            return request.is_navigation_request()
        return asker is None or asker.url.startswith(f"{self._origin}/")

    async def _read(self, path: str) -> tuple[str, bytes]:
        try:
            return path, await self._box.read_file(path, max_bytes=MAX_FILE_BYTES)
        except BoxError as error:
            if error.errno != errno.EISDIR:
                raise
        return await self._read(posixpath.join(path, "index.html"))


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
