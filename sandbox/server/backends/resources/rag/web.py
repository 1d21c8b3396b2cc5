"""Downloading the URLs that are given to rag:index."""

import re
from collections.abc import AsyncGenerator

from sandbox.net.egress import Egress
from sandbox.net.http.fetch import (
    ACCEPT,
    USER_AGENT,
    Request,
    TooLarge,
    TooManyRedirects,
    deadline,
    fetch,
)
from sandbox.server.backends import ToolError

from .indexing import TOO_LARGE
from .protocol import Served
from .settings import MAX_FILE_BYTES

_TIMEOUT = 60
_MAX_REDIRECTS = 20
_CREDENTIALS = re.compile(r"^(\w+://)[^/?#]*@")


def id_of(url: str) -> str:
    """A URL without its fragment, and without a password, which the collection would keep."""
    return _CREDENTIALS.sub(r"\1", url).partition("#")[0]


async def download(egress: Egress, url: str) -> AsyncGenerator[bytes | Served, None]:
    """An `indexing.Read` of a URL, under the session's network policy."""
    headers = {"Accept": ACCEPT, "User-Agent": USER_AGENT}
    request = Request(
        url=url, headers=headers, max_bytes=MAX_FILE_BYTES, max_redirects=_MAX_REDIRECTS
    )
    try:
        with deadline(_TIMEOUT, "the limit for one URL"):
            reply = await fetch(egress, request, retries=1)
        reply.raise_for_status()
    except TooLarge:
        raise OSError(TOO_LARGE) from None
    except TooManyRedirects:
        raise OSError(f"it redirects more than {_MAX_REDIRECTS} times") from None
    except ToolError as error:
        raise OSError(str(error)) from None
    yield Served(id_of(reply.url), reply.media_type, reply.charset)
    yield reply.body
