"""Noticing a vanished client behind a proxy on this host.

Our own peer is the proxy, which stays. Its socket to the client has the facts that `liveness`
needs, and Linux gives those of any socket in the network namespace to any user (sock_diag(7)).
"""

import socket
import struct
import sys
from contextlib import suppress
from ipaddress import ip_address

from websockets.datastructures import Headers

from gateway.transport import liveness

#: The proxy's socket to the client: "CLIENT_ADDRESS CLIENT_PORT PROXY_ADDRESS PROXY_PORT".
#: Whoever forges it can end only their own connection.
HEADER = "Towline-Client-Socket"

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_INET_DIAG_INFO = 2
_ANY = 0xFFFFFFFF
_MESSAGE_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, port
_ATTRIBUTE_HEADER = struct.Struct("=HH")  # nlattr: length, type
_REPLY_SIZE = 72  # of inet_diag_msg, which the attributes follow


def has_vanished(headers: Headers, timeout: float) -> bool:
    """Whether the client of a request with these headers has been silent to its proxy."""
    if sys.platform != "linux":
        return False
    # No header, a malformed one, or a kernel that won't say: there is nothing to go by.
    with suppress(LookupError, ValueError, struct.error, OSError):
        return liveness.is_silent(_tcp_info(_query(headers[HEADER])), timeout)
    return False


def _query(description: str) -> bytes:
    """Build the inet_diag_req_v2 for one socket."""
    client_text, client_port, proxy_text, proxy_port = description.split()
    client, proxy = ip_address(client_text), ip_address(proxy_text)
    family = socket.AF_INET if client.version == 4 else socket.AF_INET6
    wanted = 1 << (_INET_DIAG_INFO - 1)
    return (
        struct.pack("=BBBxI", family, socket.IPPROTO_TCP, wanted, _ANY)  # in any state
        + struct.pack("!HH16s16s", int(proxy_port), int(client_port), proxy.packed, client.packed)
        + struct.pack("=III", 0, _ANY, _ANY)  # any interface, and no cookie
    )


def _tcp_info(query: bytes) -> bytes:
    """Return a socket's `struct tcp_info`, or raise LookupError."""
    length = _MESSAGE_HEADER.size + len(query)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.setblocking(False)  # the reply is there by the time that `send` returns
        kernel.send(
            _MESSAGE_HEADER.pack(length, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + query
        )
        reply = kernel.recv(8192)
    if _MESSAGE_HEADER.unpack_from(reply)[1] == _SOCK_DIAG_BY_FAMILY:
        offset = _MESSAGE_HEADER.size + _REPLY_SIZE
        while offset < len(reply):
            length, kind = _ATTRIBUTE_HEADER.unpack_from(reply, offset)
            if kind == _INET_DIAG_INFO:
                return reply[offset + _ATTRIBUTE_HEADER.size : offset + length]
            offset += (length + 3) & ~3
    raise LookupError("The socket is on another host, or has closed.")
