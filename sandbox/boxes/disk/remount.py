"""A program that limits how many files the /dev/shm of bubblewrap boxes may hold.

Its arguments are that number, and the pid of each bwrap.

Only a process in the user namespace that made a tmpfs may change it. No process of the box is in
that one, and the gateway, which has threads, can't enter it. Once inside, this sees the box's own
files, so from then on it imports and runs nothing.
"""

import os
import sys

from sandbox.boxes.layers.in_box import syscalls
from sandbox.boxes.layers.in_box.syscalls import NO_DEVICES, NO_SUID, REMOUNT

#: A count below what is in use is refused, and the box may be adding to that.
_HEADROOM = 1000


def main() -> None:
    count, *boxes = sys.argv[1:]
    for bwrap in boxes:
        if os.fork() == 0:  # there is no way back from a user namespace
            try:
                _enter(_first_process(bwrap))
                _limit(int(count))
            except (FileNotFoundError, ProcessLookupError, IndexError):
                pass  # the box has gone
            except Exception as error:
                print(error, file=sys.stderr, flush=True)
            os._exit(0)
        os.wait()


def _limit(count: int) -> None:
    usage = os.statvfs("/dev/shm")
    allowed = max(count, usage.f_files - usage.f_ffree + _HEADROOM)
    if allowed < usage.f_files:
        syscalls.mount("tmpfs", "/dev/shm", REMOUNT | NO_SUID | NO_DEVICES, f"nr_inodes={allowed}")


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
    syscalls.join_owner_of(mounts)
    syscalls.join_namespace(mounts)
