"""A request and its reply, free of any HTTP library so that importing a tool stays cheap."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from msgspec import Struct

from schemas.errors import ToolError

LARGE_BYTES = 2 * 2**20


class Request(Struct, frozen=True, kw_only=True):
    """A GET, or a POST if it has a body. `max_bytes` bounds the reply, packed and unpacked."""

    url: str
    headers: Mapping[str, str] = {}
    body: bytes | None = None
    max_bytes: int
    max_redirects: int = 0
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
