"""Setting up the network namespace of a new box, so that the gateway gets its TCP.

The namespace still has only its loopback. It gets what these commands would give it:

    ip route add default dev lo src 127.0.0.1 table 100
    ip rule add ipproto tcp table 100
    ip rule add ipproto udp dport 53 table 100
    nft: type filter hook prerouting
        ip daddr 127.0.0.0/8 accept
        meta mark 0 tcp flags syn / syn,ack log group 0 drop
        meta l4proto tcp tproxy to LISTENER accept
        log group 0 drop

None of that keeps state, as NAT would in a table that the whole host shares.

The box's own kernel settings, such as for low ports, are set here too.
"""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from functools import lru_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
else:
    import _socket as socket  # the same module, without its imports

_SEND_BUFFER_BYTES = 256 * 1024  # this memory is the gateway's, and not the box's
_LOOPBACK = socket.inet_aton("127.0.0.1")
_LO, _TABLE = 1, 100
#: Stands in `ruleset` for the listener's port.
_PORT = b"\xfe\xfd"
#: A box may have this part of what the kernel allows to one user, who may be all boxes'.
_INOTIFY_SHARES = {"instances": 4, "watches": 2}
_MAX_NAMESPACES = 1024

# Linux's numbers, from linux/{netlink,rtnetlink,fib_rules}.h and linux/netfilter/.
_NETLINK_NETFILTER = 12
_REQUEST, _ACK, _CREATE, _APPEND, _NESTED = 0x1, 0x4, 0x400, 0x800, 0x8000
_RTM_NEWADDR, _RTM_NEWROUTE, _RTM_NEWRULE = 20, 24, 32
_BATCH_BEGIN, _BATCH_END, _NFTABLES, _NFULNL_CONFIG = 16, 17, 10, 0x401
_NFT_NEWTABLE, _NFT_NEWCHAIN, _NFT_NEWRULE = 0xA00, 0xA03, 0xA06
_NETWORK_HEADER, _TRANSPORT_HEADER, _META_MARK, _META_L4PROTO, _DROP, _ACCEPT = 1, 2, 3, 16, 0, 1


def set_up(answer: socket.socket, settings: int) -> None:
    """Set up the network namespace that we are in, whose loopback is up.

    Args:
        answer: Is sent the three descriptors of `CapturedNetwork`, or else an error's text.
        settings: The directory /proc/sys.
    """
    _set(settings, "net/ipv4/ip_unprivileged_port_start", 0)  # as in a Docker container
    try:
        sockets = _capture()
    except OSError as error:
        answer.send(str(error).encode())
    else:
        rights = struct.pack("3i", *(one.fileno() for one in sockets))
        answer.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])


def limit_user_namespace(settings: int) -> None:
    """Keep the user namespace that we are in from using up others' inotify and namespaces."""
    for kind in "user", "pid", "net":
        _set(settings, f"user/max_{kind}_namespaces", _MAX_NAMESPACES)
    for kind, share in _INOTIFY_SHARES.items():
        with suppress(OSError):
            host = os.open(f"fs/inotify/max_user_{kind}", os.O_RDONLY, dir_fd=settings)
            _set(settings, f"user/max_inotify_{kind}", int(os.read(host, 32)) // share)
            os.close(host)


def _set(settings: int, name: str, value: int) -> None:
    with suppress(OSError):  # in a container, they may be read-only
        setting = os.open(name, os.O_WRONLY, dir_fd=settings)
        try:
            os.write(setting, b"%d" % value)
        finally:
            os.close(setting)


def _capture() -> list[socket.socket]:
    listener = socket.socket()
    listener.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    listener.bind(("127.0.0.1", 0))
    listener.listen(256)
    sender = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1)

    log = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
    bind, copy_packets, at_once = b"\1", struct.pack("!IBx", 1024, 2), 1
    settings = _attributes({1: bind, 2: copy_packets, 5: at_once})
    _ask(log, "nfnetlink_log", _message(_NFULNL_CONFIG, _netfilter_header() + settings))
    rules = ruleset().replace(_PORT, struct.pack("!H", listener.getsockname()[1]))
    _ask(log, "nf_tables, nft_log or nft_tproxy", rules)
    _add_routes()  # last, so that after a failure there is no route, rather than one to nowhere
    return [log, sender, listener]


@lru_cache(None)
def ruleset() -> bytes:
    """The batch that loads the rules. Its numbers are the NFTA_* of linux/netfilter/nf_tables.h."""

    def expression(name: str, fields: dict[int, object]) -> bytes:
        return _attributes({1: {1: name, 2: fields}})

    def load_byte(header: int, offset: int) -> bytes:
        return expression("payload", {1: 1, 2: header, 3: offset, 4: 1})

    def load_meta(key: int) -> bytes:
        return expression("meta", {1: 1, 2: key})

    def equals(value: bytes) -> bytes:
        return expression("cmp", {1: 1, 2: 0, 3: {1: value}})

    def store(register: int, value: bytes) -> bytes:
        return expression("immediate", {1: register, 2: {1: value}})

    def verdict(code: int) -> bytes:
        return expression("immediate", {1: 0, 2: {2: {1: code}}})

    is_local = load_byte(_NETWORK_HEADER, 16) + equals(_LOOPBACK[:1])
    is_unmarked = load_meta(_META_MARK) + equals(bytes(4))
    is_tcp = load_meta(_META_L4PROTO) + equals(bytes([socket.IPPROTO_TCP]))
    keep_syn_and_ack = expression("bitwise", {1: 1, 2: 1, 3: 1, 4: {1: b"\x12"}, 5: {1: b"\0"}})
    is_syn = load_byte(_TRANSPORT_HEADER, 13) + keep_syn_and_ack + equals(b"\x02")
    to_log = expression("log", {1: bytes(2)}) + verdict(_DROP)
    to_listener = store(1, _LOOPBACK) + store(2, _PORT)
    to_listener += expression("tproxy", {1: socket.AF_INET, 2: 1, 3: 2}) + verdict(_ACCEPT)
    rules = [
        is_local + verdict(_ACCEPT),
        is_unmarked + is_tcp + is_syn + to_log,
        is_tcp + to_listener,
        to_log,
    ]
    name, prerouting = "towline", {1: 0, 2: 0}
    changes: list[tuple[int, dict[int, object]]] = [
        (_NFT_NEWTABLE, {1: name}),
        (_NFT_NEWCHAIN, {1: name, 3: name, 4: prerouting, 7: "filter"}),
    ]
    for rule in rules:
        changes.append((_NFT_NEWRULE, {1: name, 2: name, 4 | _NESTED: rule}))
    batch = [
        _message(kind, _netfilter_header() + _attributes(fields), _CREATE | _APPEND | _ACK)
        for kind, fields in changes
    ]
    begin, end = (
        _message(kind, _netfilter_header(_NFTABLES), 0) for kind in (_BATCH_BEGIN, _BATCH_END)
    )
    return b"".join([begin, *batch, end])


def _add_routes() -> None:
    """Route TCP and DNS to loopback. The numbers are those of RTA_*, FRA_* and IFA_*."""
    routing = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)

    def add(kind: int, header: bytes, fields: dict[int, object]) -> None:
        _ask(routing, "routing", _message(kind, header + _attributes(fields), _CREATE | _ACK))

    route = struct.pack("B3xBBBB4x", socket.AF_INET, _TABLE, 3, 253, 1)  # boot, link, unicast
    add(_RTM_NEWROUTE, route, {4: struct.pack("I", _LO), 7: _LOOPBACK})
    rule = struct.pack("B3xB2xB4x", socket.AF_INET, _TABLE, 1)
    add(_RTM_NEWRULE, rule, {22: bytes([socket.IPPROTO_TCP])})
    add(_RTM_NEWRULE, rule, {22: bytes([socket.IPPROTO_UDP]), 24: struct.pack("HH", 53, 53)})
    # Under AI_ADDRCONFIG, glibc looks up no family of which the machine has only the usual
    # loopback address. With only the first of these, it would not find ::1 for `localhost`.
    for family, text, prefix in (socket.AF_INET, "127.0.1.1", 8), (socket.AF_INET6, "fd00::1", 128):
        header = struct.pack("BBBBI", family, prefix, 2, 254, _LO)  # no DAD, host scope
        with suppress(OSError):  # IPv6 may be off
            add(_RTM_NEWADDR, header, {2: socket.inet_pton(family, text)})


def _netfilter_header(resource: int = 0) -> bytes:
    return struct.pack("!BxH", socket.AF_INET, resource)


def _attributes(fields: dict[int, object]) -> bytes:
    """Encode netlink attributes, by their numbers. Integers are big-endian, as in netfilter."""
    encoded = b""
    for number, value in fields.items():
        if isinstance(value, dict):
            kind, data = number | _NESTED, _attributes(value)
        elif isinstance(value, int):
            kind, data = number, struct.pack("!I", value)
        else:
            kind, data = number, value if isinstance(value, bytes) else f"{value}\0".encode()
        encoded += struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)
    return encoded


def _message(kind: int, body: bytes, flags: int = _ACK) -> bytes:
    return struct.pack("IHH8x", 16 + len(body), kind, _REQUEST | flags) + body


def _ask(netlink: socket.socket, feature: str, messages: bytes) -> None:
    """Send requests, and raise the first refusal. The kernel answers before `send` returns."""
    netlink.send(messages)
    with suppress(BlockingIOError):
        while True:
            if errno := -struct.unpack_from("i", netlink.recv(64, socket.MSG_DONTWAIT), 16)[0]:
                raise OSError(f"the kernel refused {feature}: {os.strerror(errno)}")
