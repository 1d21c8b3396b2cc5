"""Decides where a session may connect. It does no I/O."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network

from sandbox.net.egress.addresses import Address, Host, Zone, authority, parse_host, zone_of
from schemas.config import NetworkConfig
from schemas.errors import ConfigError, NotPermitted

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

    @classmethod
    def parse(cls, entry: str) -> "Rule":
        """Read `example.com`, `*.example.com`, `10.0.0.0/8` or `[::1]:80`, or raise ValueError."""
        port = None
        if match := _WITH_PORT.fullmatch(entry):
            entry, port = match[1], int(match[2])
            if not 0 < port < 65536:
                raise ValueError("the port is out of range")
        if "/" in entry:
            return cls(ip_network(entry.strip("[]")), port)
        host = parse_host(entry.removeprefix("*."))
        if isinstance(host, str):
            return cls(host, port, subdomains=entry.startswith("*."))
        ip_network(entry.strip("[]"))  # raises for "10.1" or "010.0.0.1", which are likely slips
        return cls(ip_network(host), port)

    def matches(self, host: Host, port: int) -> bool:
        if self.port not in (None, port):
            return False
        if not isinstance(self.target, str):
            return not isinstance(host, str) and host in self.target
        if self.subdomains:
            return isinstance(host, str) and host.endswith(f".{self.target}")
        return host == self.target


class Policy:
    """The operator's `box.network` settings, as two checks: before a lookup and after it."""

    def __init__(self, config: NetworkConfig) -> None:
        self._mode = config.mode
        self._rules = [_parse_entry(index, entry) for index, entry in enumerate(config.allow)]

    def check_host(self, host: Host, port: int) -> None:
        """Refuse what needs no lookup to refuse: a DNS query can itself carry data out."""
        target = authority(host, port)
        if self._mode == "none":
            raise NotPermitted(
                f'{target} is blocked: box.network.mode is "none". '
                'The operator can set it to "public" or "allowlist".'
            )
        if self._mode == "allowlist" and not self._matching(host, port):
            raise _refusal(target, 'box.network.mode is "allowlist" and it is not listed', target)

    def select(
        self, host: Host, port: int, addresses: Sequence[Address], own: Container[Address]
    ) -> list[Address]:
        """Return those of a checked host's addresses that may be dialled; refuse if none may."""
        # Whoever controls a name chooses its addresses, and anybody may control a subdomain.
        reach = max(
            (Zone.PRIVATE if r.subdomains else Zone.THIS_HOST for r in self._matching(host, port)),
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
        raise _refusal(authority(host, port), f"it {verb} {_ZONE_NAMES[zone]}", entry)

    def _matching(self, host: Host, port: int) -> list[Rule]:
        return [rule for rule in self._rules if rule.matches(host, port)]


def _refusal(target: str, reason: str, entry: str) -> NotPermitted:
    return NotPermitted(
        f'{target} is blocked: {reason}. The operator can add "{entry}" to box.network.allow.'
    )


def _parse_entry(index: int, entry: str) -> Rule:
    try:
        return Rule.parse(entry)
    except ValueError as error:
        cause = "a URL is not an entry" if "://" in entry else f"{entry!r}: {error}"
        raise ConfigError(
            f'box.network.allow[{index}]: {cause}. Write an entry like "example.com", '
            '"*.example.com", "example.com:8443", "10.0.0.0/8" or "[::1]:8080".'
        ) from None
