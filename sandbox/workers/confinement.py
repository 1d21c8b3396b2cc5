"""A worker's confinement, which leaves it only computing and the socket that it already has.

None of it needs privileges or namespaces. Seccomp alone is enough; Landlock and the resource
limits stand behind it, and do what they can on a host that has no seccomp.
"""

import ctypes
import errno
import os
import resource
import signal
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

_ALLOWED_CALLS = (
    *("read", "write", "close", "exit", "exit_group", "restart_syscall"),
    *("brk", "mmap", "mmap2", "munmap", "mremap", "mprotect", "madvise"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "sigaltstack"),
    *("clock_gettime", "clock_nanosleep", "gettimeofday", "time"),
    *("futex", "getcwd", "getpid", "gettid", "getrandom", "sched_yield"),
)
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_CAPABILITY_VERSION_3 = 0x20080522
# These two numbers are the same on every architecture but Alpha and MIPS.
_LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 444, 446
_LANDLOCK_CREATE_RULESET_VERSION = 1
#: How many rights over files each version of Landlock knows. Later ones know these too.
_LANDLOCK_FILE_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15, 5: 16}
_LANDLOCK_TRUNCATE_VERSION, _LANDLOCK_TCP_VERSION, _LANDLOCK_SCOPES_VERSION = 3, 4, 6


class Protections(Struct, frozen=True):
    """What took effect in a worker. `landlock` is the kernel's version of it, or 0."""

    seccomp: bool = False
    landlock: int = 0
    limits: bool = False

    def describe(self) -> str:
        if self.seccomp:
            means = "seccomp and Landlock" if self.landlock else "seccomp"
            return f"confined by {means}: no files, no network, no other processes"
        if not self.limits:
            return "not confined, and with no memory cap: both need Linux"
        if not self.landlock:
            gaps = "delete the gateway's files, run programs, and signal or trace its processes"
        elif self.landlock < _LANDLOCK_SCOPES_VERSION:
            gaps = "signal the gateway's processes and change the modes of its files"
            if self.landlock < _LANDLOCK_TRUNCATE_VERSION:
                gaps += ", or empty them"
        else:
            gaps = "change the modes of the gateway's files and the priority of its processes"
        return (
            "partly confined, for lack of seccomp (install libseccomp2): "
            f"they open no files or sockets, but could {gaps}"
        )


class Confinement:
    """The restrictions on a worker: prepared once in the fork server, and entered by each."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._filter = _seccomp_filter()

    def enter(self, memory: int) -> Protections:
        """Confine this process for good. It may grow by `memory` bytes."""
        with suppress(OSError):
            os.nice(5)  # interactive calls come first
        if sys.platform != "linux":
            return Protections()
        with suppress(OSError):  # if the host runs out of memory, a worker is the least loss
            Path("/proc/self/oom_score_adj").write_text("1000")
        size = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
        self._prctl(_PR_SET_NO_NEW_PRIVS, 1)
        self._prctl(_PR_SET_DUMPABLE, 0)
        self._drop_capabilities()
        self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        landlock = self._enter_landlock()
        _lower(resource.RLIMIT_AS, size + memory)
        for limit in resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_CORE:
            _lower(limit, 0)
        return Protections(self._enter_seccomp(), landlock, limits=True)

    def _prctl(self, option: int, value: int) -> None:
        self._libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    def _drop_capabilities(self) -> None:
        """Give up all capabilities, or root could raise its limits again."""
        header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
        self._libc.capset(header, bytes(24))

    def _enter_landlock(self) -> int:
        """Enforce a ruleset that covers every right and grants none."""
        version = self._syscall(_LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_CREATE_RULESET_VERSION)
        if version < 1:
            return 0
        rights = struct.pack(
            "3Q",
            (1 << _LANDLOCK_FILE_RIGHTS[min(version, max(_LANDLOCK_FILE_RIGHTS))]) - 1,
            0b11 if version >= _LANDLOCK_TCP_VERSION else 0,  # bind and connect
            0b11 if version >= _LANDLOCK_SCOPES_VERSION else 0,  # abstract sockets and signals
        )
        ruleset = self._syscall(_LANDLOCK_CREATE_RULESET, rights, len(rights), 0)
        if ruleset < 0:
            return 0
        enforced = self._syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0) == 0
        os.close(ruleset)
        return version if enforced else 0

    def _enter_seccomp(self) -> bool:
        if self._filter is None:
            return False
        try:
            self._filter.load()
        except OSError:
            return False
        return True

    def _syscall(self, *arguments: int | bytes | None) -> int:
        longs = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
        return int(self._libc.syscall(*longs))


def _seccomp_filter() -> Any:
    try:
        import pyseccomp  # type: ignore[import-untyped, unused-ignore]
    except (ImportError, OSError, RuntimeError):  # the host has no libseccomp
        return None
    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))
    for name in _ALLOWED_CALLS:
        rules.add_rule(pyseccomp.ALLOW, name)
    return rules


def _lower(limit: int, value: int) -> None:
    present = resource.getrlimit(limit)[1]
    if present != resource.RLIM_INFINITY:
        value = min(value, present)
    resource.setrlimit(limit, (value, value))
