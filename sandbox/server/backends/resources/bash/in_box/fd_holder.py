"""A process that holds descriptors for a bash which may not look into the supervisor.

Bash opens its descriptors through /proc. That is closed to it when the supervisor is root acting as
another user, so then a process of that user's holds copies. It is a new Python and no mere fork,
as the user can read its memory, and ours has the remains of what a harness ran as root.
"""

from __future__ import annotations

import sys

from sandbox.in_box import children

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
else:
    import _socket as socket  # the same module, without its import of `enum`

_FIRST_HELD = 5
# Descriptor 3 brings each command's stdin, stdout and stderr, and 4 tells bash their numbers.
_PROGRAM = """\
import _signal as signal, _socket as socket, posix as os
for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:  # as from `pkill python`
    signal.signal(number, signal.SIG_IGN)
supervisor, stdio = socket.socket(fileno=3), []
while (message := supervisor.recvmsg(1, socket.CMSG_SPACE(3 * 4)))[0]:
    for fd in stdio:
        os.close(fd)
    if stdio := [fd for _, _, numbers in message[1] for fd in memoryview(numbers).cast("i")]:
        os.write(4, b"%d %d %d\\n" % tuple(stdio))
"""


class FdHolder:
    """Holds some descriptors, and each command's stdin, stdout and stderr.

    Args:
        orders: The pipe on which it tells bash the numbers of those three.
    """

    def __init__(self, held: list[int], orders: int) -> None:
        #: What `held` are numbered there.
        self.numbers = list(range(_FIRST_HELD, _FIRST_HELD + len(held)))
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            argv = [*children.own_python(), "-I", "-S", "-c", _PROGRAM]
            self.pid = children.Child(argv, [0, 1, 2, theirs.fileno(), orders, *held]).pid
        finally:
            theirs.close()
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
