"""Slowing down guesses at tokens, tickets and resume keys.

Delaying only the wrong answers slows nobody who guesses in parallel and hangs up early. So an
address that has used its allowance has its short secrets refused without a look at them. Real
clients may share that address, behind a proxy. To spare them, a secret too long to guess is always
looked at, and repeating one wrong secret, as a client with an old token does, uses no allowance.
"""

import ipaddress
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import TypeVar

import anyio

from gateway.auth.credentials import digest
from gateway.transport.http import Rejection, Request
from sandbox.config import ConfigFile

Found = TypeVar("Found")

#: Generated tokens, tickets and resume keys all have at least this many characters.
LONG_SECRET_CHARS = 32
#: An address may make this many wrong guesses at once, and then one each interval.
BURST, INTERVAL_SECONDS = 20, 1.0
#: Addresses share this many allowances, by a hash that differs in every process.
_ALLOWANCES = 16_384
_REMEMBERED_GUESSES = 4096
_MAX_DELAYED = 256

_TOO_MANY = (
    "Too many wrong tokens came from this address. Try again in a second. "
    f"A token of {LONG_SECRET_CHARS} characters or more is never held up."
)


class Guesses:
    """A rate limit on wrong secrets, for each client address."""

    def __init__(self, file: ConfigFile) -> None:
        try:
            self._proxies = [*map(ipaddress.ip_network, file.config.server.trusted_proxies)]
        except ValueError as error:
            raise file.error(("server", "trusted_proxies"), str(error)) from None
        self._full_at: dict[int, float] = {}  # when each allowance will be whole again
        self._wrong: dict[bytes, None] = {}  # oldest first
        self._delayed = 0

    async def look_up(
        self, request: Request, secret: str, find: Callable[[str], Found | None]
    ) -> Found | None:
        """Return `find(secret)`, or raise Rejection. It never waits if the secret is right."""
        is_long = len(secret) >= LONG_SECRET_CHARS
        if is_long and (found := find(secret)):
            return found
        source = self._source(request)
        # Long and short secrets have separate allowances, so that expired tickets and keys
        # can't use up what short tokens need.
        allowance = hash((source, is_long)) % _ALLOWANCES
        now = time.monotonic()
        full_at = max(now, self._full_at.get(allowance, now))
        used_up = full_at - now > (BURST - 1) * INTERVAL_SECONDS
        if used_up and secret and not is_long:
            raise Rejection(HTTPStatus.TOO_MANY_REQUESTS, _TOO_MANY)
        if (found := find(secret)) or not secret:
            return found
        if used_up:
            await self._delay()
        # By kind too, or a guess tried as a resume key could then be tried as a token for free.
        elif self._is_new(digest(f"{find.__name__} {source} {secret}")):
            self._full_at[allowance] = full_at + INTERVAL_SECONDS
        return None

    def _source(self, request: Request) -> str:
        """Return whose allowance a request uses: an IPv4 address, or an IPv6 /64."""
        address = _parse(request.peer)
        hops = request.header_list("X-Forwarded-For")
        with suppress(ValueError):
            # Each trusted proxy vouches for the last hop. Earlier ones are the client's own words.
            while hops and any(address in network for network in self._proxies):
                address = _parse(hops.pop())
        if address.version == 6:
            return str(ipaddress.IPv6Network((int(address), 64), strict=False))
        return str(address)

    def _is_new(self, guess: bytes) -> bool:
        if guess in self._wrong:
            return False
        self._wrong[guess] = None
        if len(self._wrong) > _REMEMBERED_GUESSES:
            del self._wrong[next(iter(self._wrong))]
        return True

    async def _delay(self) -> None:
        """Delay a 401 or 410. A 429 instead would keep a client whose session has ended trying."""
        if self._delayed >= _MAX_DELAYED:
            raise Rejection(HTTPStatus.TOO_MANY_REQUESTS, _TOO_MANY)
        self._delayed += 1
        try:
            await anyio.sleep(INTERVAL_SECONDS)
        finally:
            self._delayed -= 1


def _parse(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address
