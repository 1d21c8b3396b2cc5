"""Keeping the cluster apart from the host."""

import ctypes
import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.harness import wait_for

_CGROUPS = Path("/sys/fs/cgroup")


@contextmanager
def own_cgroups(name):
    """Make a cgroup in each hierarchy, and yield {its path: the hierarchy's}."""
    made = {}
    try:
        for parent, hierarchy in _parents():
            (parent / name).mkdir()
            made[parent / name] = hierarchy
            if hierarchy.name == "cpuset":  # it starts with no processors
                for file in "cpuset.cpus", "cpuset.mems":
                    (parent / name / file).write_text((parent / file).read_text())
        yield made
    finally:
        for cgroup in made:
            wait_for(lambda cgroup=cgroup: _remove(cgroup))


def _parents():
    if (_CGROUPS / "cgroup.controllers").exists():
        yield _CGROUPS, _CGROUPS  # in v2, a group with processes can't hand out controllers
        return
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, current = line.split(":", 2)
        hierarchy = _CGROUPS / (controllers.removeprefix("name=") or "unified")
        if hierarchy.exists():
            yield hierarchy / current.lstrip("/"), hierarchy


def _remove(cgroup):
    with suppress(OSError):  # busy, until its last process has gone
        for path, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(path)
    return not cgroup.exists()


@contextmanager
def network_of(pid):
    """Move this thread, and all that it starts, into another process's network."""
    libc = ctypes.CDLL(None, use_errno=True)

    def enter(namespace):
        assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())

    with ExitStack() as stack:
        stack.callback(enter, stack.enter_context(open("/proc/thread-self/ns/net")))
        enter(stack.enter_context(open(f"/proc/{pid}/ns/net")))
        yield
