"""A process that holds descriptors for a bash which may not look into the supervisor.

Bash opens its descriptors through /proc. That is closed to it when the supervisor is root acting as
another user, so then a fork that is no more than that user holds copies.
"""

from __future__ import annotations

import os
import sys

from sandbox.in_box import children

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
else:
    import _signal as signal  # the same modules, without their imports of `enum`
    import _socket as socket

_PR_SET_DUMPABLE = 4
_STDIO_BYTES = 3 * 4


class Holder:
    """Holds some descriptors at the same numbers, and each command's stdin, stdout and stderr.

    Args:
        orders: The pipe on which it tells bash the numbers of those three.
    """

    def __init__(self, held: list[int], orders: int) -> None:
        import ctypes

        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    _keep_only([*held, orders, theirs.fileno()])
                    children.detach_from_supervisor()
                    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # which opens its /proc
                    theirs.send(b"ready")
                    _serve(theirs, orders)
                finally:
                    os._exit(0)
        finally:
            theirs.close()
        self._socket.recv(16)
        self._socket.setblocking(False)

    def hold(self, stdio: list[int]) -> bool:
        """Replace the command's descriptors, and say whether the holder was there to be told."""
        numbers = b"".join(fd.to_bytes(4, sys.byteorder) for fd in stdio)
        try:
            self._socket.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)])
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._socket.close()


def _keep_only(fds: list[int]) -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # as from `pkill python`
        signal.signal(number, signal.SIG_IGN)
    for fd in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, *fds}:
        os.closerange(fd, fd + 1)  # unlike `close`, it passes over the listing's own


def _serve(supervisor: socket.socket, orders: int) -> None:
    stdio: list[int] = []
    while True:
        message, attached, _, _ = supervisor.recvmsg(1, socket.CMSG_SPACE(_STDIO_BYTES))
        if not message:
            return
        for fd in stdio:
            os.close(fd)
        stdio = [fd for _, _, numbers in attached for fd in memoryview(numbers).cast("i")]
        if stdio:
            os.write(orders, b"%d %d %d\n" % tuple(stdio))
