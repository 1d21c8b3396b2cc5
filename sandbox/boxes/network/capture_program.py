"""A program that runs `in_box.capture` for the boxes that bubblewrap starts.

The gateway can't do that itself, as a process with threads can't enter a user namespace, and no
process of a box has the right to. Each message on stdin is the pid of what is starting a box, with
a socket for the answer.
"""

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
from functools import cache
from typing import TypeVar

from sandbox.boxes.layers.in_box import syscalls
from sandbox.boxes.network.in_box import capture

T = TypeVar("T")

_POLL_MILLISECONDS = 1
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_CAPABILITIES = {"NET_ADMIN": 12, "NET_RAW": 13, "SYS_PTRACE": 19, "SYS_ADMIN": 21}

_SIOCGIFFLAGS, _IFF_UP = 0x8913, 1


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
            with socket.socket() as inside:
                when(lambda: _is_loopback_up(inside))
            capture.set_up(answer, _settings())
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
        syscalls.join_namespace(network.fileno())
        with suppress(OSError):
            if os.fork() == 0:  # no thread can enter a user namespace
                try:
                    syscalls.join_owner_of(network.fileno())
                    capture.limit_user_namespace(_settings())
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
    syscalls.join_owner_of(network)
    syscalls.join_namespace(network)
    capture.limit_user_namespace(_settings())


@cache
def _settings() -> int:
    return os.open("/proc/sys", os.O_PATH)


def _is_loopback_up(any_socket: socket.socket) -> bool:
    request = struct.Struct("16sH22x")
    flags = request.unpack(fcntl.ioctl(any_socket, _SIOCGIFFLAGS, request.pack(b"lo", 0)))[1]
    return bool(flags & _IFF_UP)
