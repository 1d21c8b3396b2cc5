"""The workspace as a web site, under a name that others can't guess.

Chromium never sees a `file:` URL. The files reach it through the session's proxy, and not through
Playwright's routing, where a large one would hold up every session's browser.
"""

import errno
import mimetypes
import posixpath
import secrets
from urllib.parse import quote, unquote, urlsplit

import h11

from sandbox.net.egress import Response
from sandbox.server.backends import Box, BoxError, NotPermitted, ToolError
from sandbox.server.backends.resources.browser.page.tab import clean

MAX_URL_CHARS = 2000
MAX_FILE_BYTES = 32 * 2**20
_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "same-origin"}


class WorkspaceSite:
    """Serves one session's workspace, and translates between its URLs and `file:` ones."""

    def __init__(self, box: Box) -> None:
        self.host = f"workspace-{secrets.token_hex(12)}.localhost"
        self._box = box
        self._root = ""

    @property
    def _origin(self) -> str:
        return f"http://{self.host}"

    @property
    def _prefix(self) -> str:
        """What the paths of its files start with, before a slash. The workspace may be `/`."""
        return self._root.rstrip("/")

    @property
    def is_published(self) -> bool:
        return bool(self._root)

    async def publish_as(self, host: str) -> None:
        """Serve under the name of an earlier site, to which its cookies and storage belong."""
        self.host, self._root = host, await self._box.workspace()

    def display_url(self, url: str) -> str:
        """A URL as callers see it."""
        if url.startswith(self._origin):
            url = f"file://{quote(self._prefix)}{url.removeprefix(self._origin)}"
        return clean(url, MAX_URL_CHARS)

    async def publish(self, file_url: str) -> str:
        """Return the address at which the browser finds a file."""
        parts = urlsplit(file_url)
        self._root = await self._box.workspace()
        path = posixpath.normpath(posixpath.join(self._root, unquote(parts.path)))
        if parts.netloc not in ("", "localhost") or not f"{path}/".startswith(f"{self._prefix}/"):
            raise NotPermitted(f"Only files under {self._root} can be opened. Copy it there.")
        inner = quote(path.removeprefix(self._prefix)) + "/" * parts.path.endswith("/")
        return self._origin + parts._replace(scheme="", netloc="", path=inner or "/").geturl()

    async def serve(self, request: h11.Request) -> Response:
        """Answer a request for one of the site's files."""
        if not _may_see(request):
            return Response(403, b"Other sites may not read the workspace.", headers=_HEADERS)
        path = unquote(urlsplit(request.target.decode()).path)
        try:
            path, body = await self._read(self._prefix + posixpath.normpath(path))
        except ToolError as error:
            return Response(404, str(error).encode(), headers=_HEADERS)
        kind = mimetypes.guess_type(path)[0] or "text/plain"
        if kind.startswith("text/") and _is_utf8(body):
            kind += "; charset=utf-8"
        return Response(200, body, kind, _HEADERS)

    async def _read(self, path: str) -> tuple[str, bytes]:
        try:
            return path, await self._box.read_file(path, max_bytes=MAX_FILE_BYTES)
        except BoxError as error:
            if error.errno != errno.EISDIR:
                raise
        return await self._read(posixpath.join(path, "index.html"))


def _may_see(request: h11.Request) -> bool:
    """Other sites may not load or frame the files, even if they have learned the name."""
    headers = dict(request.headers)  # no script can set these two
    return (
        headers.get(b"sec-fetch-site") == b"same-origin"
        or headers.get(b"sec-fetch-dest") == b"document"
    )


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
