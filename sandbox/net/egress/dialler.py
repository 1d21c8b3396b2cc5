"""Looks a host up once, has the policy judge its addresses, and connects to one of those."""

import copy
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from ipaddress import ip_address
from itertools import chain, zip_longest

import anyio
from anyio.abc import ByteStream

from sandbox.net.egress.addresses import Address, Host, authority, parse_host
from sandbox.net.egress.policy import Policy
from sandbox.net.egress.upstream import Upstream
from schemas.config import NetworkConfig
from schemas.errors import InvalidParams, TimedOut, ToolError

_MAX_LOOKUPS = 64
_MAX_ADDRESSES = 8
_HEAD_START = 0.25  # seconds that an address has before the next is tried too (RFC 8305)


class Egress:
    """Opens the connections that `box.network` permits.

    Raises:
        ConfigError: An `allow` entry is malformed.
    """

    def __init__(self, config: NetworkConfig) -> None:
        self._config = config
        self._policy = Policy(config)
        self._upstream = Upstream(os.environ)
        # Slow name servers must not use up the threads that tools run in.
        self._lookups = anyio.CapacityLimiter(_MAX_LOOKUPS)

    def for_session(self) -> "Egress":
        """A copy whose policy is one session's own. It shares the threads that look names up."""
        return copy.copy(self)

    async def connect(self, host: str, port: int) -> ByteStream:
        """Open a TCP connection, which the caller closes.

        Raises:
            NotPermitted: The policy forbids it.
            ToolError: The host is malformed, unknown, unreachable or too slow.
        """
        try:
            parsed = parse_host(host)
        except ValueError:
            raise InvalidParams(f"{host[:100]!r} is not a host name or an address.") from None
        if not 0 < port < 65536:
            raise InvalidParams(f"{port} is not a port: ports run from 1 to 65535.")
        self._policy.check_host(parsed, port)
        target = authority(parsed, port)
        with anyio.move_on_after(self._config.connect_timeout):
            try:
                return await self._dial(parsed, port)
            except OSError as error:
                raise ToolError(f"Could not connect to {target}: {_cause(error)}.") from error
        raise TimedOut(
            f"Could not connect to {target} in {self._config.connect_timeout:g} s "
            "(box.network.connect_timeout)."
        )

    async def _dial(self, host: Host, port: int) -> ByteStream:
        addresses, own = await anyio.to_thread.run_sync(
            _look_up, host, abandon_on_cancel=True, limiter=self._lookups
        )
        if addresses:
            addresses = self._policy.select(host, port, addresses, own)[:_MAX_ADDRESSES]
        proxy = self._upstream.proxy_for(host, port, addresses)
        if proxy and self._config.proxy_resolves_names:
            return await proxy.reach(host, port, as_asked=True)
        if not addresses:
            cure = "; if only its proxy can, the operator can set box.network.proxy_resolves_names"
            raise OSError(f"the gateway could not resolve that name{cure if proxy else ''}")
        if proxy:
            return await _race(
                [partial(proxy.reach, a, port, as_asked=a == host) for a in addresses]
            )
        return await _race([partial(anyio.connect_tcp, a, port) for a in addresses])


def _look_up(host: Host) -> tuple[list[Address], set[Address]]:
    """Return the addresses of `host` and of this machine, whose interfaces come and go."""
    import psutil

    own = {
        ip_address(entry.address.partition("%")[0])
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
    return _resolve(host) if isinstance(host, str) else [host], own


def _resolve(name: str) -> list[Address]:
    try:
        records = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    hosts = dict.fromkeys(parse_host(str(record[4][0]).partition("%")[0]) for record in records)
    addresses = [host for host in hosts if not isinstance(host, str)]
    # Alternate the families, so that a broken one costs a single head start.
    preferred = [a for a in addresses if a.version == addresses[0].version]
    others = [a for a in addresses if a.version != addresses[0].version]
    return [a for a in chain.from_iterable(zip_longest(preferred, others)) if a is not None]


async def _race(attempts: Sequence[Callable[[], Awaitable[ByteStream]]]) -> ByteStream:
    """Start the attempts one after another, and keep the first that connects."""
    if len(attempts) == 1:
        return await attempts[0]()
    streams: list[ByteStream] = []
    errors: list[OSError] = []

    async def run(attempt: Callable[[], Awaitable[ByteStream]], failed: anyio.Event) -> None:
        try:
            streams.append(await attempt())
            group.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with anyio.create_task_group() as group:
            for attempt in attempts:
                group.start_soon(run, attempt, failed := anyio.Event())
                with anyio.move_on_after(_HEAD_START):
                    await failed.wait()
        if not streams:
            raise errors[-1]
        return streams.pop(0)
    finally:
        for loser in streams:
            await anyio.aclose_forcefully(loser)


def _cause(error: OSError) -> str:
    """anyio reports "All connection attempts failed"; the reason is in the cause."""
    cause = error.__cause__
    if isinstance(cause, OSError) and cause.errno and "attempts failed" in str(error):
        return os.strerror(cause.errno).lower()
    return str(error)
