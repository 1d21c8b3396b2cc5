"""The workspace as a web site, under a name that others can't guess.

Chromium never sees a `file:` URL. The files reach it through the session's proxy, and not through
Playwright's routing, where a large one would hold up every session's browser.
"""

import errno
import io
import mimetypes
import posixpath
import secrets
from collections.abc import Awaitable, Callable
from urllib.parse import quote, unquote, urlsplit

import anyio
import h11
from anyio.abc import ByteStream

from sandbox.boxes.errors import BoxError
from sandbox.concurrency.notifier import Notifier
from sandbox.net.egress.streams import MAX_HEAD_BYTES
from sandbox.server.backends import Box, NotPermitted, ToolError
from sandbox.server.backends.resources.browser.page.tab import clean

MAX_URL_CHARS = 2000
MAX_FILE_BYTES = 32 * 2**20


class WorkspaceSite:
    def __init__(self, box: Box) -> None:
        self.host = f"workspace-{secrets.token_hex(12)}.localhost"
        self._box = box
        self._origin = f"http://{self.host}"
        self._root = ""

    def display_url(self, url: str) -> str:
        """A URL as callers see it."""
        if url.startswith(self._origin):
            url = f"file://{quote(self._root)}{url.removeprefix(self._origin)}"
        return clean(url, MAX_URL_CHARS)

    async def publish(self, file_url: str) -> str:
        """Return the address at which the browser finds a file."""
        parts = urlsplit(file_url)
        self._root = await self._box.workspace()
        path = posixpath.normpath(posixpath.join(self._root, unquote(parts.path)))
        if parts.netloc not in ("", "localhost") or not f"{path}/".startswith(f"{self._root}/"):
            raise NotPermitted(f"Only files under {self._root} can be opened. Copy it there.")
        inner = quote(path.removeprefix(self._root)) + "/" * parts.path.endswith("/")
        return self._origin + parts._replace(scheme="", netloc="", path=inner or "/").geturl()

    def connect(self) -> ByteStream:
        return _Connection(self._answer)

    async def _answer(self, request: h11.Request) -> bytes:
        path = self._root + posixpath.normpath(unquote(request.target.partition(b"?")[0]))
        if not _may_see(request):
            status, body, kind = 403, b"Other sites may not read the workspace.", "text/plain"
        else:
            try:
                path, body = await self._read(path)
                status, kind = 200, mimetypes.guess_type(path)[0] or "text/plain"
            except ToolError as error:
                status, body, kind = 404, str(error).encode(), "text/plain"
        if kind.startswith("text/") and _is_utf8(body):
            kind += "; charset=utf-8"
        head = (
            f"HTTP/1.1 {status} \r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n"
            "Cache-Control: no-store\r\nReferrer-Policy: same-origin\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if request.method == b"HEAD" else body)

    async def _read(self, path: str) -> tuple[str, bytes]:
        try:
            return path, await self._box.read_file(path, max_bytes=MAX_FILE_BYTES)
        except BoxError as error:
            if error.errno != errno.EISDIR:
                raise
        return await self._read(posixpath.join(path, "index.html"))


class _Connection(ByteStream):
    """Takes one request from the proxy, gives its answer and ends."""

    def __init__(self, answer: Callable[[h11.Request], Awaitable[bytes]]) -> None:
        self._answer = answer
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._arrived = Notifier()
        self._reply: io.BytesIO | None = None

    async def send(self, item: bytes) -> None:
        if self._http.their_state is h11.IDLE:
            self._http.receive_data(item)
            self._arrived.notify()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.lowlevel.checkpoint()
        while self._reply is None:
            try:
                request = self._http.next_event()
            except h11.RemoteProtocolError:  # such as TLS through a tunnel
                raise anyio.BrokenResourceError from None
            if isinstance(request, h11.Request):
                self._reply = io.BytesIO(await self._answer(request))
            else:
                await self._arrived.wait()
        if data := self._reply.read(max_bytes):
            return data
        raise anyio.EndOfStream

    async def send_eof(self) -> None:
        """The answer doesn't depend on it."""

    async def aclose(self) -> None:
        """It holds nothing but memory."""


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
