"""Decides where a session may connect. It does no I/O."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_network

from sandbox.net.egress.addresses import (
    GATEWAY_HOST,
    LOOPBACK,
    Address,
    Host,
    Zone,
    authority,
    parse_host,
    zone_of,
)
from schemas.config import NetworkConfig
from schemas.errors import ConfigError, InvalidParams, NotPermitted

#: From the narrowest to the widest.
_MODES = ("none", "allowlist", "public")
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")
_ZONE_NAMES = {
    Zone.PRIVATE: "a private address",
    Zone.THIS_HOST: "an address of the gateway's own host",
    Zone.SPECIAL: "a link-local, cloud metadata or reserved address",
}


@dataclass(frozen=True, slots=True)
class Rule:
    """A name, the subdomains of a name, or a network; on one port or on all."""

    target: str | IPv4Network | IPv6Network
    port: int | None = None
    subdomains: bool = False
    #: As it was written.
    entry: str = field(default="", compare=False)

    @classmethod
    def parse(cls, entry: str) -> "Rule":
        """Read `example.com`, `*.example.com`, `10.0.0.0/8` or `[::1]:80`, or raise ValueError."""
        target, port = entry, None
        if match := _WITH_PORT.fullmatch(entry):
            target, port = match[1], int(match[2])
            if not 0 < port < 65536:
                raise ValueError("the port is out of range")
        if "/" in target:
            return cls(ip_network(target.strip("[]")), port, entry=entry)
        host = parse_host(target.removeprefix("*."))
        if isinstance(host, str):
            return cls(host, port, target.startswith("*."), entry)
        ip_network(target.strip("[]"))  # raises for "10.1" or "010.0.0.1", which are likely slips
        return cls(ip_network(host), port, entry=entry)

    def matches(self, host: Host, port: int | None) -> bool:
        """Whether it names this host, on this port or, without one, on any."""
        if port is not None and self.port not in (None, port):
            return False
        if host == GATEWAY_HOST and self.target == "localhost":
            return not self.subdomains
        if not isinstance(self.target, str):
            if host == GATEWAY_HOST:
                return any(address in self.target for address in LOOPBACK)
            return not isinstance(host, str) and host in self.target
        if self.subdomains:
            return isinstance(host, str) and host.endswith(f".{self.target}")
        return host == self.target

    def covers(self, other: "Rule") -> bool:
        """Whether it matches all that `other` does."""
        if self.port not in (None, other.port):
            return False
        if not isinstance(other.target, str):
            return self.matches(other.target[0], None) and self.matches(other.target[-1], None)
        if other.subdomains:
            return self.subdomains and self.matches(f"any.{other.target}", None)
        return self.matches(other.target, None)


class Policy:
    """The operator's `box.network` settings, as two checks: before a lookup and after it."""

    def __init__(self, config: NetworkConfig) -> None:
        self.mode = config.mode
        self._rules = [self._parse(index, entry) for index, entry in enumerate(config.allow)]

    def check_host(self, host: Host, port: int | None) -> None:
        """Refuse what needs no lookup to refuse: a DNS query can itself carry data out.

        Without a port, refuse only a host that is closed on every port.
        """
        target = str(host) if port is None else authority(host, port)
        if self.mode == "none":
            raise self._closed(target)
        if self.mode == "allowlist" and not self._matching(host, port):
            raise self._unlisted(target)

    def select(
        self, host: Host, port: int, addresses: Sequence[Address], own: Container[Address]
    ) -> list[Address]:
        """Return those of a checked host's addresses that may be dialled; refuse if none may."""
        # Whoever controls a name chooses its addresses, and anybody may control a subdomain.
        names = [rule for rule in self._matching(host, port) if isinstance(rule.target, str)]
        reach = max(
            (Zone.PRIVATE if rule.subdomains else Zone.THIS_HOST for rule in names),
            default=Zone.PUBLIC,
        )
        permitted = [
            address
            for address in addresses
            if zone_of(address, own) <= reach or self._matching(address, port)
        ]
        if permitted:
            return permitted
        zone = zone_of(addresses[0], own)
        verb = "resolves to" if isinstance(host, str) else "is"
        entry = authority(addresses[0] if zone is Zone.SPECIAL else host, port)
        raise self._refusal(authority(host, port), f"it {verb} {_ZONE_NAMES[zone]}", entry)

    def excess_over(self, other: "Policy", *, by_mode_alone: bool) -> str | None:
        """Name the mode or the entry with which this policy would open more than `other`."""
        if _MODES.index(self.mode) > _MODES.index(other.mode):
            return f'The mode "{self.mode}"'
        if self.mode != "none" and not by_mode_alone:
            for rule in self._rules:
                if not any(wider.covers(rule) for wider in other._rules):
                    return f'The entry "{rule.entry}"'
        return None

    def _matching(self, host: Host, port: int | None) -> list[Rule]:
        return [rule for rule in self._rules if rule.matches(host, port)]

    def _closed(self, target: str) -> NotPermitted:
        return NotPermitted(
            f'{target} is blocked: box.network.mode is "none". '
            'The operator can set it to "public" or "allowlist".'
        )

    def _unlisted(self, target: str) -> NotPermitted:
        return self._refusal(target, 'box.network.mode is "allowlist" and it is not listed', target)

    def _refusal(self, target: str, reason: str, entry: str) -> NotPermitted:
        return NotPermitted(
            f'{target} is blocked: {reason}. The operator can add "{entry}" to box.network.allow.'
        )

    def _parse(self, index: int, entry: str) -> Rule:
        try:
            return Rule.parse(entry)
        except ValueError as error:
            raise ConfigError(f"box.network.allow[{index}]: {_advice(entry, error)}") from None


class SessionPolicy(Policy):
    """A session's own policy, which a connection must pass as well as the operator's.

    Its refusals name no cure: agents read them, and the policy is not theirs to change.
    """

    def _closed(self, target: str) -> NotPermitted:
        return NotPermitted(f"{target} is blocked: this session has no network.")

    def _unlisted(self, target: str) -> NotPermitted:
        return NotPermitted(f"{target} is blocked: it is not on this session's allowlist.")

    def _refusal(self, target: str, reason: str, entry: str) -> NotPermitted:
        return NotPermitted(f"{target} is blocked in this session: {reason}.")

    def _parse(self, index: int, entry: str) -> Rule:
        try:
            return Rule.parse(entry)
        except ValueError as error:
            raise InvalidParams(f"allow[{index}]: {_advice(entry, error)}") from None


def _advice(entry: str, error: ValueError) -> str:
    cause = "a URL is not an entry" if "://" in entry else f"{entry!r:.300}: {error!s:.300}"
    return (
        f'{cause}. Write an entry like "example.com", "*.example.com", "example.com:8443", '
        '"10.0.0.0/8" or "[::1]:8080".'
    )
