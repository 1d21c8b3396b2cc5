"""A program that sets up the network namespaces of new boxes, so that the gateway gets their TCP.

The gateway can't do that itself, as a process with threads can't enter a user namespace, and no
process of a box has the right to. Each message on stdin is the pid of what is starting a box, with
a socket for the answer: the three descriptors of `CapturedNetwork`, or else an error's text.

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

As it alone has the right to, it also sets the box's own kernel settings: for low ports and inotify.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_POLL_MILLISECONDS = 1
_SEND_BUFFER_BYTES = 256 * 1024  # this memory is the gateway's, and not the box's
_LOOPBACK = socket.inet_aton("127.0.0.1")
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_LO, _TABLE = 1, 100
#: A box may have this part of what the kernel allows to the user whom all boxes share.
_INOTIFY_SHARES = {"instances": 4, "watches": 2}
_CAPABILITIES = {"NET_ADMIN": 12, "NET_RAW": 13, "SYS_PTRACE": 19, "SYS_ADMIN": 21}

# Linux's numbers, from linux/{nsfs,sockios,netlink,rtnetlink,fib_rules}.h and linux/netfilter/.
_NS_GET_USERNS, _SIOCGIFFLAGS, _IFF_UP, _NETLINK_NETFILTER = 0xB701, 0x8913, 1, 12
_REQUEST, _ACK, _CREATE, _APPEND, _NESTED = 0x1, 0x4, 0x400, 0x800, 0x8000
_RTM_NEWADDR, _RTM_NEWROUTE, _RTM_NEWRULE = 20, 24, 32
_BATCH_BEGIN, _BATCH_END, _NFTABLES, _NFULNL_CONFIG = 16, 17, 10, 0x401
_NFT_NEWTABLE, _NFT_NEWCHAIN, _NFT_NEWRULE = 0xA00, 0xA03, 0xA06
_NETWORK_HEADER, _TRANSPORT_HEADER, _META_MARK, _META_L4PROTO, _DROP, _ACCEPT = 1, 2, 3, 16, 0, 1

_libc = ctypes.CDLL(None, use_errno=True)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    warnings.simplefilter("ignore", DeprecationWarning)  # about the fork in `_join`
    requests = socket.socket(fileno=0)
    is_privileged = _is_privileged()
    while True:
        pid, descriptors, _, _ = socket.recv_fds(requests, 16, 1)
        if not pid:
            return
        answer = socket.socket(fileno=descriptors[0])
        if is_privileged:  # a thread is enough then, and costs far less than a fork
            threading.Thread(target=_serve, args=(pid.decode(), answer, _join), daemon=True).start()
            continue
        with answer, suppress(OSError):  # if the fork fails, the gateway sees the socket close
            if os.fork() == 0:  # there is no way back from a user namespace
                try:
                    _serve(pid.decode(), answer, _join_as_owner)
                finally:
                    os._exit(0)


def _is_privileged() -> bool:
    with open("/proc/self/status") as status:
        capabilities = next(int(line.split()[1], 16) for line in status if "CapEff:" in line)
    return all(capabilities >> bit & 1 for bit in _CAPABILITIES.values())


def _serve(pid: str, answer: socket.socket, join: Callable[[str], None]) -> None:
    def when(find: Callable[[], T | None]) -> T:
        """Poll, as this runs while the box is being built. Leave if the gateway has hung up."""
        hang_up = select.poll()
        hang_up.register(answer, select.POLLIN)
        while not (found := find()):
            if hang_up.poll(_POLL_MILLISECONDS):
                sys.exit()
        # It hangs up when the box ends, after which the pid may become another process's.
        if hang_up.poll(0):
            sys.exit()
        return found

    with answer, suppress(BrokenPipeError):
        try:
            outside = os.stat(_OWN_NAMESPACE)
            join(when(lambda: _process_inside(pid)))
            if os.path.samestat(outside, os.stat(_OWN_NAMESPACE)):
                raise OSError("the box has no network namespace of its own")
            _open_low_ports()
            listener = socket.socket()
            when(lambda: _is_loopback_up(listener))
            sockets = _capture(listener)
            socket.send_fds(answer, [b"."], [one.fileno() for one in sockets])
        except OSError as error:
            answer.send(str(error).encode())


def _process_inside(pid: str) -> str | None:
    """This process or a descendant that is in another network namespace, if one is yet."""
    own = os.stat("/proc/self/net/dev").st_ino  # unlike ns/net, anyone may look at these
    with suppress(FileNotFoundError, ProcessLookupError, IndexError):
        while os.stat(f"/proc/{pid}/net/dev").st_ino == own:
            with open(f"/proc/{pid}/task/{pid}/children", "rb") as children:
                pid = children.read().split()[-1].decode()
        return pid
    return None


def _join(pid: str) -> None:
    with open(f"/proc/{pid}/ns/net", "rb", buffering=0) as network:
        _setns(network.fileno())
        with suppress(OSError):
            if os.fork() == 0:  # no thread can enter a user namespace
                try:
                    _setns(fcntl.ioctl(network, _NS_GET_USERNS))
                    _limit_inotify()
                finally:
                    os._exit(0)


def _join_as_owner(pid: str) -> None:
    """Join by way of the user namespace, in which its owner has every capability."""
    try:
        _join_through_user_namespace(pid)
    except PermissionError:  # root in a container owns those of boxes on layers, but no others
        owner = os.stat(f"/proc/{pid}")
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)
        _join_through_user_namespace(pid)


def _join_through_user_namespace(pid: str) -> None:
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    _setns(fcntl.ioctl(network, _NS_GET_USERNS))
    _setns(network)
    _limit_inotify()


def _limit_inotify() -> None:
    """Keep the user namespace that we have entered from using up the other boxes' inotify."""
    for kind, share in _INOTIFY_SHARES.items():
        with suppress(OSError), open(f"/proc/sys/fs/inotify/max_user_{kind}", "rb") as host:
            _set(f"user/max_inotify_{kind}", int(host.read()) // share)


def _setns(namespace: int) -> None:
    if _libc.setns(namespace, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _is_loopback_up(any_socket: socket.socket) -> bool:
    request = struct.Struct("16sH22x")
    flags = request.unpack(fcntl.ioctl(any_socket, _SIOCGIFFLAGS, request.pack(b"lo", 0)))[1]
    return bool(flags & _IFF_UP)


def _open_low_ports() -> None:
    """Let the box's servers listen below port 1024, as in a Docker container."""
    _set("net/ipv4/ip_unprivileged_port_start", 0)


def _set(setting: str, value: int) -> None:
    with suppress(OSError), open(f"/proc/sys/{setting}", "wb", buffering=0) as file:
        file.write(b"%d" % value)  # in a container, it may be read-only


def _capture(listener: socket.socket) -> list[socket.socket]:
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
    _ask(log, "nf_tables, nft_log or nft_tproxy", _ruleset(listener.getsockname()[1]))
    _add_routes()  # last, so that after a failure there is no route, rather than one to nowhere
    return [log, sender, listener]


def _ruleset(port: int) -> bytes:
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
    to_listener = store(1, _LOOPBACK) + store(2, struct.pack("!H", port))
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


if __name__ == "__main__":
    main()
