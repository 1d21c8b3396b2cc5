"""Looks a host up once, has the policy judge its addresses, and connects to one of those."""

import copy
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from ipaddress import ip_address
from itertools import chain, zip_longest
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import ByteStream
from msgspec import Struct

from sandbox.net.egress.addresses import (
    GATEWAY_HOST,
    LOOPBACK,
    Address,
    Host,
    authority,
    parse_host,
)
from sandbox.net.egress.policy import Policy, SessionPolicy
from sandbox.net.egress.streams import close_now
from sandbox.net.egress.upstream import Upstream
from schemas.config import NetworkConfig
from schemas.errors import InvalidParams, NotPermitted, TimedOut, ToolError

MAX_SESSION_ENTRIES = 256
_MAX_LOOKUPS = 64
_MAX_ADDRESSES = 8
_HEAD_START = 0.25  # seconds that an address has before the next is tried too (RFC 8305)


class NetworkPolicy(Struct, frozen=True):
    """What one session may reach, as plain data. An `allow` of None is the operator's list."""

    mode: Literal["none", "public", "allowlist"]
    allow: tuple[str, ...] | None = None


_PUBLIC = NetworkPolicy("public")


class _Target(NamedTuple):
    """What the policy judges of a connection."""

    host: Host
    port: int
    addresses: list[Address]
    own_addresses: set[Address]


class Egress:
    """Opens the connections that `box.network` permits, and a session's own policy too.

    Raises:
        ConfigError: An `allow` entry is malformed.
    """

    def __init__(self, config: NetworkConfig) -> None:
        self.policy = NetworkPolicy(config.mode)
        #: The HTTP client's pool. Its connections refer to the call that opened them, so from any
        #: table outside the session, even a weak one, it would keep the whole session in memory.
        self.http_pool: object = None
        self._config = config
        #: The operator's, and then the session's if it has one. A connection must pass each.
        self._checks = [Policy(config)]
        self._open: WeakKeyDictionary[ByteStream, _Target] = WeakKeyDictionary()
        self._upstream = Upstream(os.environ)
        # Slow name servers must not use up the threads that tools run in.
        self._lookups = anyio.CapacityLimiter(_MAX_LOOKUPS)

    def for_session(self) -> "Egress":
        """A copy whose policy is one session's own. It shares the threads that look names up."""
        egress = copy.copy(self)
        egress._open, egress.http_pool = WeakKeyDictionary(), None
        return egress

    def set_policy(
        self,
        mode: Literal["none", "public", "allowlist"] | None,
        allow: Sequence[str] | None,
        *,
        may_widen: bool,
    ) -> None:
        """Judge new connections by another policy. `close_forbidden` applies it to open ones.

        Args:
            mode: By default `allowlist` if there is an `allow`, and otherwise the operator's.
            allow: By default the operator's.
            may_widen: Whether it may open more than the present policy, up to the operator's.

        Raises:
            InvalidParams: An entry is malformed.
            NotPermitted: It would open too much.
        """
        if allow is not None and len(allow) > MAX_SESSION_ENTRIES:
            raise InvalidParams(f"`allow` may have {MAX_SESSION_ENTRIES} entries.")
        wanted = NetworkPolicy(
            mode or (self._config.mode if allow is None else "allowlist"),
            None if allow is None else tuple(allow),
        )
        entries = self._config.allow if wanted.allow is None else wanted.allow
        check = SessionPolicy(NetworkConfig(mode=wanted.mode, allow=entries))
        operators, present = self._checks[0], self._checks[-1]
        # Only a lookup tells whether a name is public, and the operator's check comes after that.
        if excess := check.excess_over(operators, by_mode_alone=operators.mode == "public"):
            raise NotPermitted(f"{excess} opens more than the operator's box.network does.")
        if not may_widen and (
            excess := check.excess_over(present, by_mode_alone=self.policy == _PUBLIC)
        ):
            raise NotPermitted(
                f"{excess} opens more than the session has now. Only a token's session:network "
                "can widen that."
            )
        self.policy, self._checks = wanted, [operators, check]

    async def close_forbidden(self) -> None:
        """End the open connections that the policy no longer permits."""
        for stream, target in list(self._open.items()):
            try:
                self._confirm(target)
            except NotPermitted:
                await self._close(stream)

    async def close_all(self) -> None:
        """End the connections that are still open, such as idle ones in a pool."""
        for stream in list(self._open):
            await self._close(stream)

    def check_host(self, host: str, port: int | None = None) -> Host:
        """Parse a host, and raise NotPermitted if it can be refused without a lookup."""
        try:
            parsed = parse_host(host)
        except ValueError:
            raise InvalidParams(f"{host[:100]!r} is not a host name or an address.") from None
        if port is not None and not 0 < port < 65536:
            raise InvalidParams(f"{port} is not a port: ports run from 1 to 65535.")
        for check in self._checks:
            check.check_host(parsed, port)
        return parsed

    def opens_gateway_port(self, port: int) -> bool:
        """Whether the policy opens this port of `host.internal`."""
        try:
            self._select(_Target(GATEWAY_HOST, port, list(LOOPBACK), set()))
        except NotPermitted:
            return False
        return True

    async def connect(self, host: str, port: int) -> ByteStream:
        """Open a TCP connection, which the caller closes.

        Raises:
            NotPermitted: The policy forbids it.
            ToolError: The host is malformed, unknown, unreachable or too slow.
        """
        parsed = self.check_host(host, port)
        target = authority(parsed, port)
        with anyio.move_on_after(self._config.connect_timeout):
            try:
                return await self._connect(parsed, port)
            except OSError as error:
                raise ToolError(f"Could not connect to {target}: {_cause(error)}.") from error
        raise TimedOut(
            f"Could not connect to {target} in {self._config.connect_timeout:g} s "
            "(box.network.connect_timeout)."
        )

    async def _connect(self, host: Host, port: int) -> ByteStream:
        found = await anyio.to_thread.run_sync(
            _look_up, host, abandon_on_cancel=True, limiter=self._lookups
        )
        target = _Target(host, port, *found)
        target = target._replace(addresses=self._select(target)[:_MAX_ADDRESSES])
        stream = await self._dial(host, port, target.addresses)
        try:
            self._confirm(target)  # the policy may have changed meanwhile
        except NotPermitted:
            await close_now(stream)
            raise
        self._open[stream] = target
        return stream

    async def _close(self, stream: ByteStream) -> None:
        self._open.pop(stream, None)
        await close_now(stream)

    def _select(self, target: _Target) -> list[Address]:
        """The addresses that every check permits. Raises NotPermitted if that leaves none."""
        host, port, addresses, own_addresses = target
        for check in self._checks:
            check.check_host(host, port)
            if addresses:
                addresses = check.select(host, port, addresses, own_addresses)
        return addresses

    def _confirm(self, target: _Target) -> None:
        """Raise NotPermitted unless a connection is permitted, whichever address it went to."""
        for addresses in [[address] for address in target.addresses] or [[]]:
            self._select(target._replace(addresses=addresses))

    async def _dial(self, host: Host, port: int, addresses: list[Address]) -> ByteStream:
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

    if host == GATEWAY_HOST:
        return list(LOOPBACK), set()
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
        await close_now(*streams)


def _cause(error: OSError) -> str:
    """anyio reports "All connection attempts failed"; the reason is in the cause."""
    cause = error.__cause__
    if isinstance(cause, OSError) and cause.errno and "attempts failed" in str(error):
        return os.strerror(cause.errno).lower()
    return str(error)
