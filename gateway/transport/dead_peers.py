"""Ending the connections of clients whose host has vanished, as `gateway.client.liveness` tells.

Behind a proxy our own peer is the proxy, which stays. If it is on this host, its socket to the
client has the facts, and Linux gives those of any socket in the network namespace to any user
(sock_diag(7)).
"""

import socket
import struct
import sys
from contextlib import suppress
from ipaddress import ip_address

import anyio
from websockets import Headers

from gateway.client import liveness
from gateway.transport.connection import Connection
from gateway.transport.websocket import SocketHandler, WebSocket

#: The proxy's socket to the client: "CLIENT_ADDRESS CLIENT_PORT PROXY_ADDRESS PROXY_PORT".
#: Whoever forges it can end only their own connection.
_PROXY_HEADER = "Towline-Client-Socket"

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_INET_DIAG_INFO = 2
_ANY = 0xFFFFFFFF
_MESSAGE_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, port
_ATTRIBUTE_HEADER = struct.Struct("=HH")  # nlattr: length, type
_REPLY_SIZE = 72  # of inet_diag_msg, which the attributes follow


def proxy_socket(headers: Headers) -> str:
    """Return a request's description of its proxy's socket to the client. It may be empty."""
    return " ".join(headers.get_all(_PROXY_HEADER))


class DeadPeerMonitor:
    """Ends connections whose client's kernel has been silent for `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._watched: dict[Connection, str] = {}  # each with its `proxy_socket`

    async def watch(self, serve: SocketHandler, proxy_socket: str, websocket: WebSocket) -> None:
        """Run a handler, watching its connection, and the proxy's socket if there is one."""
        connection = websocket.connection
        if not connection.transport.is_closing():
            liveness.keep_probing(connection.transport.get_extra_info("socket"), self._timeout)
        self._watched[connection] = proxy_socket
        try:
            await serve(websocket)
        finally:
            del self._watched[connection]

    async def run(self) -> None:
        """Check every watched connection, again and again."""
        while True:
            await anyio.sleep(self._timeout / 12)
            for connection, proxy_socket in list(self._watched.items()):
                if self._has_vanished(connection, proxy_socket):
                    connection.abort()
                await anyio.lowlevel.checkpoint()

    def _has_vanished(self, connection: Connection, proxy_socket: str) -> bool:
        if connection.transport.is_closing():  # it may have closed since the sweep began
            return False
        own_socket = connection.transport.get_extra_info("socket")
        if own_socket and liveness.has_vanished(own_socket, self._timeout):
            return True
        if proxy_socket and sys.platform == "linux":
            # A malformed header, or a kernel that won't say: there is nothing to go by.
            with suppress(LookupError, ValueError, struct.error, OSError):
                return liveness.is_silent(_tcp_info(proxy_socket), self._timeout)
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


def _tcp_info(description: str) -> bytes:
    """Return the `struct tcp_info` of the socket that the proxy's header describes."""
    query = _query(description)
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
