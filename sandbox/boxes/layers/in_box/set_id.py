"""Letting a box make set-uid and set-gid files on its own disk, but not in a mount of the host.

A seccomp filter sees the mode of a `chmod`, but not which file it is for. So it hands the calls
that set those bits to a process of the box that has no filter, which makes them or refuses. No
other process can trace that one, and if it is killed, all such calls fail.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import errno
import fcntl
import os
import stat
import struct
from contextlib import suppress

from . import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# From linux/seccomp.h: the ioctls, `seccomp_notif` and `seccomp_notif_resp`.
_RECEIVE, _SEND, _IS_WAITING = 0xC0502100, 0xC0182101, 0x40082102
_NOTIFICATION, _RESPONSE = struct.Struct("QI4xiI8x3Q24x"), struct.Struct("Qqi4x")
_AT_FDCWD, _INT, _PATH_MAX = -100 & 0xFFFF_FFFF, 0xFFFF_FFFF, 4096


def serve(listener: int, calls: dict[tuple[int, int], str]) -> NoReturn:
    """Answer a filter's notifications. `calls` has their names, by architecture and number."""
    syscalls.prctl(syscalls.PR_SET_NAME, "towline-chmod")
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:  # as from `pkill -f python`
        signal.signal(number, signal.SIG_IGN)
    while True:
        with suppress(FileNotFoundError, InterruptedError):  # the caller has been interrupted
            notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
            cookie, pid, number, architecture, *arguments = _NOTIFICATION.unpack(notification)
            failure = 0
            try:
                path, mode = _read_arguments(f"/proc/{pid}", calls[architecture, number], arguments)
                _act_as(f"/proc/{pid}")
                fcntl.ioctl(listener, _IS_WAITING, notification[:8])  # so the pid was the caller's
                _chmod(path, mode & 0o7777)
            except (OSError, OverflowError) as error:
                failure = getattr(error, "errno", errno.EFAULT)
            syscalls.act_on_files_as(0, 0)
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(cookie, 0, -failure))


def _read_arguments(process: str, call: str, arguments: list[int]) -> tuple[str, int]:
    """Return a call's mode, and the path by which we reach its file."""
    if call == "fchmod":
        return f"{process}/fd/{arguments[0] & _INT}", arguments[1]
    directory, address, mode = arguments if call == "fchmodat" else (_AT_FDCWD, *arguments[:2])
    with open(f"{process}/mem", "rb", buffering=0) as memory:
        path = os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0])
    if path.startswith("/proc/self/"):  # which is how glibc avoids following a link
        return path.replace("/proc/self", process, 1), mode
    if path.startswith("/"):
        return f"{process}/root{path}", mode
    start = "cwd" if directory & _INT == _AT_FDCWD else f"fd/{directory & _INT}"
    return path and f"{process}/{start}/{path}", mode


def _act_as(process: str) -> None:
    with open(f"{process}/status", "rb") as file:
        status = {name: values for name, *values in map(bytes.split, file)}
    with suppress(PermissionError):  # a box with one user has no say over its groups
        os.setgroups([int(group) for group in status[b"Groups:"]])
    syscalls.act_on_files_as(int(status[b"Uid:"][-1]), int(status[b"Gid:"][-1]))


def _chmod(path: str, mode: int) -> None:
    file = os.open(path, os.O_PATH)
    try:
        # All that comes from the host is mounted nosuid. On a directory the bits grant nothing.
        if os.fstatvfs(file).f_flag & os.ST_NOSUID and not stat.S_ISDIR(os.fstat(file).st_mode):
            raise OSError(errno.EPERM, "it is not on the box's own disk")
        os.chmod(f"/proc/self/fd/{file}", mode)
    finally:
        os.close(file)
