"""Opening sockets to one gateway."""

import asyncio
import copy
import os
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from ssl import SSLContext
from urllib.parse import SplitResult, parse_qsl, quote, urlencode, urlsplit

from websockets import InvalidStatus, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from .errors import ConnectionFailed, Refused

DEFAULT_URL = "ws://127.0.0.1:8765"
_ORIGIN_OPTIONS = ("session", "checkpoint", "workspace", "if_held")


def _split(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("ws", "wss", "http", "https") and parts.hostname:
            return parts
    # It isn't quoted, as it may hold the token.
    raise ConnectionFailed(f"The gateway's URL must look like {DEFAULT_URL} or wss://HOST.")


def _parameters(text: str) -> dict[str, str]:
    """Parse a query or a fragment. As at the gateway, a `+` is no space: tokens may hold one."""
    return dict(parse_qsl(text.replace("+", "%2B")))


class Connector:
    """A gateway's address and token, from the arguments or the environment."""

    def __init__(self, url: str | None, token: str | None, ssl: SSLContext | None) -> None:
        parts = _split(url or os.environ.get("TOWLINE_URL") or DEFAULT_URL)
        self._query = _parameters(parts.query)
        # It travels in a header, so that neither proxies' logs nor our errors hold it.
        in_url = self._query.pop("token", None) or _parameters(parts.fragment).get("token")
        self.token = token or in_url or os.environ.get("TOWLINE_TOKEN", "")
        scheme = parts.scheme.replace("http", "ws")
        self._url = f"{scheme}://{parts.netloc}{parts.path or '/'}"
        self._is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._tls = {"ssl": ssl} if ssl else {}

    def for_fork(self, token: str) -> "Connector":
        """The same gateway, without what its URL chose for the first session to start from."""
        other = copy.copy(self)
        other.token = token
        other._query = {k: v for k, v in self._query.items() if k not in _ORIGIN_OPTIONS}
        return other

    async def connect(
        self, token: str, query: Mapping[str, object], retry_for: float
    ) -> ClientConnection:
        """Open a socket. While the gateway is full, keep trying for `retry_for` seconds."""
        deadline = time.monotonic() + retry_for
        while True:
            try:
                return await self._connect_once(token, query)
            except Refused as refusal:
                if refusal.retry_after is None or time.monotonic() + refusal.retry_after > deadline:
                    raise
                # Spread out, or all who were refused together would return together.
                await asyncio.sleep(refusal.retry_after * random.uniform(1, 1.5))

    async def _connect_once(self, token: str, query: Mapping[str, object]) -> ClientConnection:
        wanted = self._query | {key: value for key, value in query.items() if value is not None}
        if not (token.isascii() and token.isprintable()):
            raise ConnectionFailed("The token holds a character that no header can carry.")
        try:
            return await connect(
                f"{self._url}?{urlencode(wanted, quote_via=quote)}",
                additional_headers={"Authorization": f"Bearer {token.strip()}".strip()},
                compression=None,
                max_size=None,
                ping_timeout=None,  # a pong waits behind the frames that we are slow to read
                proxy=None if self._is_local else True,
                **self._tls,  # type: ignore[arg-type]
            )
        except InvalidStatus as error:
            response = error.response
            wait = next(iter(response.headers.get_all("Retry-After")), "")
            cause = response.body.decode(errors="replace").strip()[:500] or response.reason_phrase
            status = response.status_code
            if status == HTTPStatus.UNAUTHORIZED and not token:
                cause = "No token was given. Set TOWLINE_TOKEN to the one that the gateway uses."
            raise Refused(
                f"{cause} ({status})", status, int(wait) if wait.isdecimal() else None
            ) from None
        except (OSError, asyncio.TimeoutError, WebSocketException, ValueError) as error:
            raise ConnectionFailed(f"Can't reach a gateway at {self._url}: {error}") from None
