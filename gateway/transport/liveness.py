"""Telling a client whose host has vanished from one that is only busy.

An agent that blocks its event loop answers no WebSocket ping, but its kernel still acknowledges
TCP. So only the kernel's silence counts. TCP_USER_TIMEOUT won't do: it also ends a connection
whose receiver is there but has let its buffer fill.
"""

import select
import socket
import struct
import sys
from contextlib import suppress

# From Linux's `struct tcp_info`: retransmits, probes and last_ack_recv.
_TCP_INFO = struct.Struct("2x B B 52x I")
_TCP_RTO_MAX_MS = 44  # Linux 6.15 and later
_PROBES = 6
#: uvloop's sockets raise ValueError once they have closed.
_CLOSED = (OSError, ValueError)


def keep_probing(connection: socket.socket, timeout: float) -> None:
    """Have the kernel question a quiet peer, and give up on it after about `timeout` seconds."""
    interval = max(1, int(timeout / _PROBES))
    if sys.platform == "darwin":
        idle = socket.TCP_KEEPALIVE
    else:
        idle = socket.TCP_KEEPIDLE
    with suppress(*_CLOSED):  # an older kernel, or a peer that has already left
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, idle, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
        # Probes of a full receiver otherwise back off to one every two minutes.
        connection.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, min(interval, 120) * 1000)


def has_vanished(connection: socket.socket, timeout: float) -> bool:
    """Cover what keep-alive doesn't: it stands still while there is data to deliver."""
    if sys.platform != "linux":
        return False
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except _CLOSED:
        return False
    return is_silent(info, timeout)


def is_silent(tcp_info: bytes, timeout: float) -> bool:
    """Whether a socket's peer has left the kernel's tries unanswered for `timeout` seconds."""
    retransmits, probes, silent_ms = _TCP_INFO.unpack_from(tcp_info)
    return bool((retransmits > 1 or probes > 1) and silent_ms > timeout * 1000)


def has_hung_up(connection: socket.socket) -> bool:
    """Whether the peer has closed or reset the connection, however much is still unread."""
    if sys.platform != "linux":
        return False
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLRDHUP)
    return bool(poller.poll(0))
