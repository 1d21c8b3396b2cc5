"""HTTP requests with a deadline and bounded retries. Importing this loads no HTTP library."""

import importlib
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import responses

import anyio
from msgspec import Struct

from sandbox.net.egress import Egress
from schemas.errors import TimedOut, ToolError

LARGE_BYTES = 2 * 2**20
#: The headers with which a document is asked for.
ACCEPT = "text/html, application/xhtml+xml, application/pdf, text/*;q=0.9, */*;q=0.5"
USER_AGENT = "Mozilla/5.0 (compatible; Towline)"
#: The statuses after which another attempt may work.
TRANSIENT = frozenset({429, 500, 502, 503, 504, 529})
_FIRST_PAUSE = 0.5


class Request(Struct, frozen=True, kw_only=True):
    """A GET, or a POST if it has a body. `max_bytes` bounds the reply, packed and unpacked."""

    url: str
    headers: Mapping[str, str] = {}
    body: bytes | None = None
    max_bytes: int
    max_redirects: int = 0
    retry_on: frozenset[int] = TRANSIENT
    #: Awaited before more than LARGE_BYTES of the reply are held, perhaps more than once.
    wait_for_room: Callable[[], Awaitable[None]] | None = None


class Reply(Struct, frozen=True, kw_only=True):
    """The last response, after any redirects. Header names are in lower case."""

    url: str
    status: int
    headers: Mapping[str, str]
    charset: str | None
    body: bytes

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    def raise_for_status(self) -> None:
        """Raise ToolError unless the request succeeded."""
        if self.status >= 300:
            status = f"{self.status} {responses.get(self.status, '')}".strip()
            wait = f" Try again in {self.retry_after:.0f} s." if self.retry_after else ""
            raise ToolError(f"{self.url:.300} answered {status}.{wait}")

    @property
    def retry_after(self) -> float | None:
        """The seconds that the server asks us to wait, given as a number or as a date."""
        value = self.headers.get("retry-after", "")
        if value.isdecimal():
            return float(value)
        try:
            return max(0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
        except (ValueError, TypeError, OverflowError):
            return None


class Interrupted(ToolError):
    """The connection broke, so another attempt may work."""


class TooLarge(ToolError):
    """The reply is over the request's `max_bytes`."""


class TooManyRedirects(ToolError):
    """The redirects went on past the request's `max_redirects`."""


_exchange: Callable[[Egress, Request], Awaitable[Reply]] | None = None


@contextmanager
def deadline(seconds: float, setting: str) -> Iterator[None]:
    """A time limit for a block. Past it, TimedOut names the `setting` that holds the limit."""
    with anyio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise TimedOut(f"No complete answer came within {seconds:g} s ({setting}).")


async def fetch(egress: Egress, request: Request, retries: int) -> Reply:
    """Send a request under a `deadline`. After a transient failure, pause and send it again.

    A reply is returned whatever its status, and at once if it asks for a longer pause than the
    deadline leaves.
    """
    global _exchange
    if _exchange is None:  # importing httpx2 and reading certificates would stall the loop
        name = f"{__package__}.client"
        _exchange = (await anyio.to_thread.run_sync(importlib.import_module, name)).exchange
    for attempt in range(retries):
        pause = _FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1)
        try:
            reply = await _exchange(egress, request)
        except Interrupted:
            pass
        else:
            if reply.status not in request.retry_on:
                return reply
            if (asked := reply.retry_after) is not None:
                pause = asked
            if anyio.current_time() + pause >= anyio.current_effective_deadline():
                return reply
        await anyio.sleep(pause)
    return await _exchange(egress, request)
