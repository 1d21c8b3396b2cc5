"""The seccomp filter of a bubblewrap box: the system calls that its programs may make.

It allows about what Docker's default profile does. A call that is not listed fails with ENOSYS,
as on an older kernel, so programs fall back from calls newer than this list. `clone3` is left out
for that effect: a filter can't read its flags, and the C library then uses `clone`.

Unlike Docker, it lets programs make user, process and network namespaces, because Chromium does
not start without all three unless it is given `--no-sandbox`. Mounts, packet sockets and netfilter,
which such namespaces would open up, stay closed.
"""

import os
import stat
import struct
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, Self

from schemas.config import Mount
from schemas.errors import Unavailable

#: By subject. A name that an architecture or this libseccomp lacks is skipped there.
_ALLOWED = {
    "descriptors": """
        close close_range dup dup2 dup3 fcntl fcntl64 flock ioctl pipe pipe2 eventfd eventfd2
        memfd_create memfd_secret""",
    "reading and writing": """
        open openat openat2 creat read readv pread64 preadv preadv2 write writev pwrite64 pwritev
        pwritev2 lseek _llseek sendfile sendfile64 splice tee vmsplice copy_file_range truncate
        truncate64 ftruncate ftruncate64 fallocate sync syncfs fsync fdatasync sync_file_range
        sync_file_range2 arm_sync_file_range readahead fadvise64 fadvise64_64 arm_fadvise64_64
        cachestat io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents
        io_pgetevents_time64""",
    "directories": """
        getcwd chdir fchdir chroot getdents getdents64 mkdir mkdirat rmdir mknod mknodat link linkat
        symlink symlinkat readlink readlinkat rename renameat renameat2 unlink unlinkat
        inotify_init inotify_init1 inotify_add_watch inotify_rm_watch""",
    "attributes of files": """
        stat stat64 lstat lstat64 fstat fstat64 newfstatat fstatat64 statx statfs statfs64 fstatfs
        fstatfs64 name_to_handle_at access faccessat faccessat2 umask chmod fchmod fchmodat
        fchmodat2 chown chown32 lchown lchown32 fchown fchown32 fchownat utime utimes futimesat
        utimensat utimensat_time64 getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr
        listxattr llistxattr flistxattr removexattr lremovexattr fremovexattr""",
    "memory": """
        brk mmap mmap2 munmap mremap mprotect madvise mincore msync mseal mlock mlock2 mlockall
        munlock munlockall remap_file_pages membarrier pkey_alloc pkey_free pkey_mprotect
        map_shadow_stack cacheflush riscv_flush_icache""",
    "processes": """
        fork vfork clone unshare execve execveat exit exit_group wait4 waitid waitpid getpid getppid
        gettid getpgid setpgid getpgrp getsid setsid pidfd_open process_mrelease prctl arch_prctl
        getrlimit ugetrlimit setrlimit prlimit64 getrusage times""",
    "threads": """
        futex futex_time64 futex_wait futex_waitv futex_wake futex_requeue get_robust_list
        set_robust_list set_tid_address get_thread_area set_thread_area set_tls modify_ldt rseq
        swapcontext""",
    "scheduling": """
        sched_yield sched_getaffinity sched_setaffinity sched_getattr sched_setattr sched_getparam
        sched_setparam sched_getscheduler sched_setscheduler sched_get_priority_min
        sched_get_priority_max sched_rr_get_interval sched_rr_get_interval_time64 getpriority
        setpriority ioprio_get ioprio_set getcpu""",
    "identity": """
        getuid getuid32 geteuid geteuid32 getresuid getresuid32 getgid getgid32 getegid getegid32
        getresgid getresgid32 getgroups getgroups32 setuid setuid32 setreuid setreuid32 setresuid
        setresuid32 setfsuid setfsuid32 setgid setgid32 setregid setregid32 setresgid setresgid32
        setfsgid setfsgid32 setgroups setgroups32 capget capset""",
    "signals": """
        kill tkill tgkill pidfd_send_signal rt_sigaction rt_sigprocmask sigprocmask rt_sigpending
        rt_sigsuspend rt_sigtimedwait rt_sigtimedwait_time64 rt_sigqueueinfo rt_tgsigqueueinfo
        rt_sigreturn sigreturn sigaltstack signalfd signalfd4 pause restart_syscall""",
    "time": """
        time gettimeofday clock_gettime clock_gettime64 clock_getres clock_getres_time64 adjtimex
        clock_adjtime clock_adjtime64 nanosleep clock_nanosleep clock_nanosleep_time64 alarm
        getitimer setitimer timer_create timer_delete timer_getoverrun timer_gettime timer_gettime64
        timer_settime timer_settime64 timerfd_create timerfd_gettime timerfd_gettime64
        timerfd_settime timerfd_settime64""",
    "waiting": """
        select _newselect pselect6 pselect6_time64 poll ppoll ppoll_time64 epoll_create
        epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2""",
    "sockets": """
        socket socketpair bind listen accept accept4 connect shutdown getsockname getpeername
        getsockopt setsockopt send sendto sendmsg sendmmsg recv recvfrom recvmsg recvmmsg
        recvmmsg_time64""",
    "System V and POSIX IPC": """
        ipc shmget shmat shmdt shmctl semget semop semtimedop semtimedop_time64 semctl msgget msgsnd
        msgrcv msgctl mq_open mq_unlink mq_notify mq_getsetattr mq_timedsend mq_timedsend_time64
        mq_timedreceive mq_timedreceive_time64""",
    "the machine": "uname sysinfo getrandom riscv_hwprobe",
    "debuggers": "ptrace process_vm_readv process_vm_writev personality breakpoint",
    "further confinement": """
        seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self""",
}
#: These say "not permitted", which is clearer to whoever runs `mount` or `perf`.
_FORBIDDEN = """
    mount umount2 pivot_root setns sethostname bpf perf_event_open userfaultfd keyctl add_key
    request_key io_uring_setup syslog"""

#: For each `uname -m`, libseccomp's names for the architectures whose programs it runs. Those of
#: any other, such as x32, get ENOSYS from every call.
ARCHITECTURES = {
    "x86_64": ("X86_64", "X86"),
    "aarch64": ("AARCH64", "ARM"),
    "armv7l": ("ARM",),
    "i686": ("X86",),
    "ppc64le": ("PPC64LE",),
    "riscv64": ("RISCV64",),
    "s390x": ("S390X",),
}
_MACHINE = os.uname().machine

# Linux's numbers, as the gateway of an SSH box may run on another system.
_EPERM, _ENOSPC, _ENOSYS, _EOPNOTSUPP, _EAFNOSUPPORT = 1, 28, 38, 95, 97
_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_NETLINK_ROUTE, _NETLINK_SOCK_DIAG, _NETLINK_KOBJECT_UEVENT = 0, 4, 15
_CLONE_NEWNS, _CLONE_NEWCGROUP, _CLONE_NEWUTS, _CLONE_NEWIPC = 1 << 17, 1 << 25, 1 << 26, 1 << 27
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
#: The level and the option that load a table: of iptables, ip6tables, arptables and ebtables.
_NETFILTER_OPTIONS = ((0, 64), (41, 64), (0, 96), (0, 128))
#: The type and number, without the size, of ALLOCSP, ALLOCSP64, RESVSP, RESVSP64 and ZERO_RANGE.
_ALLOCATING_IOCTLS = (0x580A, 0x5824, 0x5828, 0x582A, 0x5839)
#: FALLOC_FL_PUNCH_HOLE, _COLLAPSE_RANGE and _INSERT_RANGE. Linux lets none mix with another mode.
_MODES_THAT_ALLOCATE_NOTHING = 0x02 | 0x08 | 0x20
#: The kernel ignores the upper half of an `int` argument, so a refusal must ignore it too.
_INT = 0xFFFF_FFFF

#: What a filter does with a `chmod` that sets the set-uid or set-gid bit. Unless it allows that, it
#: also refuses all other ways to make a program which runs with more rights than its caller's.
SetId = Literal["allow", "refuse", "notify"]
#: Which argument is the mode. In the last, the one before it has the flags.
_CHMOD_CALLS = {"chmod": 1, "fchmod": 1, "fchmodat": 2}
_CREATING_CALLS = {"creat": 1, "mknod": 1, "mknodat": 2}
_OPENING_CALLS = {"open": 2, "openat": 3}
_O_CREAT, _O_TMPFILE, _SECCOMP_FILTER_FLAG_NEW_LISTENER = 0o100, 0o20000000, 8
#: A filter can't read an attribute's name, but `security.capability` has one of these sizes.
_CAPABILITY_BYTES = (20, 24)

_INSTRUCTION = struct.Struct("HBBI")
_BPF_JUMP, _BPF_RETURN = 0x05, 0x06


@cache
def compile_filter(
    *, max_allocation: int | None, set_id: SetId = "allow", machine: str = _MACHINE
) -> bytes:
    """Return the BPF program for `bwrap --seccomp`. The first call blocks; raises Unavailable.

    Args:
        max_allocation: The box's disk limit in bytes, if periodic checks keep it. Preallocation
            would outrun those, so it then fails: with ENOSPC beyond this size, and otherwise with
            EOPNOTSUPP, at which `posix_fallocate` writes the blocks instead.
        set_id: Must not be "allow" for a box that can write to a folder of its host.
        machine: `uname -m` of the host that runs the box.
    """
    lib = _libseccomp()
    if machine not in ARCHITECTURES:
        raise Unavailable(f"There is no seccomp filter for {machine}. Use another provider.")

    # libseccomp can't say "allow this call, except with these arguments" in an allow list.
    refusals = _new_filter(lib, lib.ALLOW, machine)
    _refuse_arguments(lib, refusals, machine)
    if max_allocation is not None:
        _refuse_preallocation(lib, refusals, max_allocation)
    if set_id != "allow":
        _guard_set_id(lib, refusals, lib.NOTIFY if set_id == "notify" else lib.ERRNO(_EPERM))

    calls = _new_filter(lib, lib.ERRNO(_ENOSYS), machine)
    with suppress(OSError):  # before libseccomp 2.5
        calls.set_attr(lib.Attr.CTL_OPTIMIZE, 2)  # a binary tree
    for action, names in (lib.ALLOW, " ".join(_ALLOWED.values())), (lib.ERRNO(_EPERM), _FORBIDDEN):
        for name in names.split():
            if (number := lib.resolve_syscall(lib.Arch.NATIVE, name)) != -1:
                calls.add_rule(action, number)
    return _chain(_export(refusals), _export(calls), lib.ALLOW)


@dataclass(frozen=True)
class Filters:
    """The filters for one provider's boxes on this host. By default they filter nothing."""

    usual: bytes = b""
    #: These two are for boxes with a writable mount. See `SetId`.
    refusing: bytes = b""
    notifying: bytes = b""
    #: The number of the call `seccomp`, and the calls that notify, by architecture and number.
    notified: tuple[int, dict[tuple[int, int], str]] | None = None

    @classmethod
    def compile(cls, mounts: Sequence[Mount], max_allocation: int | None) -> Self:
        """Make those that boxes with some of these mounts need. This blocks."""
        compiled = partial(compile_filter, max_allocation=max_allocation)
        usual, lib = compiled(), _libseccomp()
        if not any(mount.writable for mount in mounts):
            return cls(usual)
        calls = {
            (architecture, lib.resolve_syscall(architecture, name)): name
            for architecture in (getattr(lib.Arch, each) for each in ARCHITECTURES[_MACHINE])
            for name in _CHMOD_CALLS
        }
        notified = lib.resolve_syscall(lib.Arch.NATIVE, "seccomp"), calls
        return cls(usual, compiled(set_id="refuse"), compiled(set_id="notify"), notified)

    def for_box(self, mounts: Sequence[Mount]) -> bytes:
        return self.refusing if any(mount.writable for mount in mounts) else self.usual


def _libseccomp() -> Any:
    try:
        import pyseccomp  # type: ignore[import-untyped, unused-ignore]
    except RuntimeError:
        raise Unavailable("libseccomp is missing: install the libseccomp2 package.") from None
    return pyseccomp


def _new_filter(lib: Any, default: int, machine: str) -> Any:
    rules = lib.SyscallFilter(default)
    rules.remove_arch(lib.Arch.NATIVE)
    for name in ARCHITECTURES[machine]:
        rules.add_arch(getattr(lib.Arch, name))
    rules.set_attr(lib.Attr.ACT_BADARCH, lib.ERRNO(_ENOSYS))
    return rules


def _refuse_arguments(lib: Any, rules: Any, machine: str) -> None:
    def equals(index: int, value: int, mask: int = _INT) -> Any:
        return lib.Arg(index, lib.MASKED_EQ, mask, value)

    def none_of(index: int, *values: int) -> list[Any]:
        gaps = (value for value in range(max(values)) if value not in values)
        return [lib.Arg(index, lib.GT, max(values)), *(equals(index, gap) for gap in gaps)]

    forbid, unsupported = lib.ERRNO(_EPERM), lib.ERRNO(_EAFNOSUPPORT)
    for flag in _CLONE_NEWNS, _CLONE_NEWCGROUP, _CLONE_NEWUTS, _CLONE_NEWIPC:
        rules.add_rule(forbid, "unshare", equals(0, flag, mask=flag))
        rules.add_rule(forbid, "clone", equals(1 if machine == "s390x" else 0, flag, mask=flag))
    for request in _TIOCSTI, _TIOCLINUX:
        rules.add_rule(forbid, "ioctl", equals(1, request))

    # With this, a 32-bit program would hide the arguments of the calls below from the filter.
    rules.add_rule(lib.ERRNO(_ENOSYS), "socketcall")
    for family in none_of(0, _AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK):
        rules.add_rule(unsupported, "socket", family)
    rules.add_rule(unsupported, "socketpair", lib.Arg(0, lib.NE, _AF_UNIX))
    for protocol in none_of(2, _NETLINK_ROUTE, _NETLINK_SOCK_DIAG, _NETLINK_KOBJECT_UEVENT):
        rules.add_rule(unsupported, "socket", equals(0, _AF_NETLINK), protocol)
    for level, option in _NETFILTER_OPTIONS:
        rules.add_rule(forbid, "setsockopt", equals(1, level), equals(2, option))


def _refuse_preallocation(lib: Any, rules: Any, max_bytes: int) -> None:
    allocates = lib.Arg(1, lib.MASKED_EQ, _MODES_THAT_ALLOCATE_NOTHING, 0)
    rules.add_rule(lib.ERRNO(_ENOSPC), "fallocate", allocates, lib.Arg(3, lib.GT, max_bytes))
    rules.add_rule(lib.ERRNO(_EOPNOTSUPP), "fallocate", allocates, lib.Arg(3, lib.LE, max_bytes))
    for request in _ALLOCATING_IOCTLS:
        rules.add_rule(lib.ERRNO(_EOPNOTSUPP), "ioctl", lib.Arg(1, lib.MASKED_EQ, 0xFFFF, request))


def _guard_set_id(lib: Any, rules: Any, on_chmod: int) -> None:
    def has(index: int, bit: int) -> Any:
        return lib.Arg(index, lib.MASKED_EQ, bit, bit)

    forbid = lib.ERRNO(_EPERM)
    for bit in stat.S_ISUID, stat.S_ISGID:
        for name, mode in (_CHMOD_CALLS | _CREATING_CALLS).items():
            rules.add_rule(on_chmod if name in _CHMOD_CALLS else forbid, name, has(mode, bit))
        for name, mode in _OPENING_CALLS.items():
            for flag in _O_CREAT, _O_TMPFILE:
                rules.add_rule(forbid, name, has(mode - 1, flag), has(mode, bit))
    for name in "openat2", "fchmodat2":  # programs fall back to the calls above
        if lib.resolve_syscall(lib.Arch.NATIVE, name) != -1:
            rules.add_rule(lib.ERRNO(_ENOSYS), name)
    for name in "setxattr", "lsetxattr", "fsetxattr":
        for size in _CAPABILITY_BYTES:
            rules.add_rule(lib.ERRNO(_EOPNOTSUPP), name, lib.Arg(3, lib.MASKED_EQ, _INT, size))
    if on_chmod == lib.NOTIFY:  # a listener of the box's own could let the calls through
        rules.add_rule(forbid, "seccomp", has(1, _SECCOMP_FILTER_FLAG_NEW_LISTENER))


def _export(rules: Any) -> bytes:
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


def _chain(first: bytes, second: bytes, allow: int) -> bytes:
    """Join two programs into one, in which the second judges whatever the first allows."""
    steps = list(_INSTRUCTION.iter_unpack(first))
    for index, (code, _, _, operand) in enumerate(steps):
        if (code, operand) == (_BPF_RETURN, allow):
            steps[index] = (_BPF_JUMP, 0, 0, len(steps) - index - 1)
    return b"".join(_INSTRUCTION.pack(*step) for step in steps) + second
