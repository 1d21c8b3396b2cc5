"""A program that limits how many files the tmpfs mounts of bubblewrap boxes may hold.

Usage: echo PID_OF_BWRAP... | remount.py PATH COUNT [PATH COUNT]...

Only a process in the user namespace that made a tmpfs may change it. No process of the box is in
that one, and the gateway, which has threads, can't enter it. Once inside, this sees the box's own
files, so from then on it imports and runs nothing.
"""

import ctypes
import fcntl
import os
import sys

_NS_GET_USERNS = 0xB701
_MS_NOSUID, _MS_NODEV, _MS_REMOUNT = 2, 4, 32
#: A count below what is in use is refused, and the box may be adding to that.
_HEADROOM = 1000

_libc = ctypes.CDLL(None, use_errno=True)


def main(boxes: list[str], counts: dict[str, str]) -> None:
    for bwrap in boxes:
        if os.fork() == 0:  # there is no way back from a user namespace
            try:
                _enter(_first_process(bwrap))
                _limit(counts)
            except (FileNotFoundError, ProcessLookupError, IndexError):
                pass  # the box has gone
            except Exception as error:
                print(error, file=sys.stderr, flush=True)
            os._exit(0)
        os.wait()


def _limit(counts: dict[str, str]) -> None:
    for path, count in counts.items():
        usage = os.statvfs(path)
        allowed = max(int(count), usage.f_files - usage.f_ffree + _HEADROOM)
        if allowed < usage.f_files:
            flags = ctypes.c_ulong(_MS_REMOUNT | _MS_NOSUID | _MS_NODEV)
            _check(_libc.mount(None, os.fsencode(path), None, flags, b"nr_inodes=%d" % allowed))


def _first_process(pid: str) -> str:
    """The box's process 1: the child of the innermost bwrap."""
    while _pid_namespaces(pid) == _pid_namespaces("self"):
        with open(f"/proc/{pid}/task/{pid}/children") as children:
            pid = children.read().split()[0]
    return pid


def _pid_namespaces(pid: str) -> int:
    with open(f"/proc/{pid}/status", "rb") as status:
        return next(len(line.split()) for line in status if line.startswith(b"NSpid:"))


def _enter(pid: str) -> None:
    # As the namespace's owner: in a container, root may lack the capabilities to do it otherwise.
    owner = os.stat(f"/proc/{pid}")
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)
    mounts = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
    _check(_libc.setns(fcntl.ioctl(mounts, _NS_GET_USERNS), 0))
    _check(_libc.setns(mounts, 0))


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    main(sys.stdin.read().split(), dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True)))
