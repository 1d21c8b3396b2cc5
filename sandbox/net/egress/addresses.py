"""Parses hosts in all their spellings, and classifies addresses as public, private or special."""

import re
import socket
from collections.abc import Container
from contextlib import suppress
from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address, ip_network

Address = IPv4Address | IPv6Address
Host = Address | str

#: The name of the gateway's host, whose `localhost` is not a box's. It is never looked up.
GATEWAY_HOST = "host.internal"
LOOPBACK: tuple[Address, ...] = (IPv4Address("127.0.0.1"), IPv6Address("::1"))

_MAX_NAME_LENGTH = 253
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")

_PRIVATE = [
    ip_network(network)
    for network in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")
]
# Ranges that would otherwise pass for public or private.
_SPECIAL = [
    ip_network(network)
    for network in (
        "100.100.100.200/32",  # Alibaba Cloud's metadata
        "168.63.129.16/32",  # Azure's host agent
        "fd00:ec2::/32",  # AWS's metadata and pod credentials
        "fd20:ce::254/128",  # Google Cloud's metadata
        "192.0.0.0/24",  # protocol assignments, which older Pythons call global
        "2002::/16",  # 6to4, a tunnel to any IPv4 address
    )
]
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")


class Zone(IntEnum):
    """Kinds of address. The higher the zone, the more exactly an operator has to name it."""

    PUBLIC = 0
    PRIVATE = 1
    THIS_HOST = 2
    SPECIAL = 3  # link-local, cloud metadata, multicast, reserved


def parse_host(text: str) -> Host:
    """Return the address that `text` spells, or else the name in its canonical form.

    Raises:
        ValueError: It is neither.
    """
    if len(text) <= _MAX_NAME_LENGTH + 1 and "%" not in text:
        if ":" in text:
            address = IPv6Address(text.removeprefix("[").removesuffix("]"))
            return address.ipv4_mapped or address
        name = text if text.isascii() else text.encode("idna").decode()
        name = name.lower().removesuffix(".")
        if _NAME.fullmatch(name):
            with suppress(OSError):  # inet_aton knows 2130706433, 0x7f.1 and 0177.0.0.1
                return IPv4Address(socket.inet_aton(name))
            return name
    raise ValueError("not a host name or an address")


def authority(host: Host, port: int) -> str:
    """Format `host:port` as URLs and `allow` do."""
    return f"[{host}]:{port}" if isinstance(host, IPv6Address) else f"{host}:{port}"


def zone_of(address: Address, own_addresses: Container[Address]) -> Zone:
    """Classify an address, given those of this host's interfaces."""
    if address in _NAT64:
        address = IPv4Address(address.packed[-4:])
    if address.is_loopback or address in own_addresses:
        return Zone.THIS_HOST
    if address.is_multicast or any(address in network for network in _SPECIAL):
        return Zone.SPECIAL
    if any(address in network for network in _PRIVATE):
        return Zone.PRIVATE
    if address.is_global and (address.version == 4 or address in _GLOBAL_UNICAST):
        return Zone.PUBLIC
    return Zone.SPECIAL
