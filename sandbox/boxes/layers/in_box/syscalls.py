"""The system calls for namespaces, mounts and capabilities that Python 3.8 has no function for."""

from __future__ import annotations

import ctypes
import fcntl
import os

CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWUTS, CLONE_NEWIPC = 1 << 17, 1 << 25, 1 << 26, 1 << 27
CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET = 1 << 28, 1 << 29, 1 << 30
#: These have the same values as flags of `mount` and as attributes of a detached mount.
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
REMOUNT = 32
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_NO_NEW_PRIVS = 1, 4, 15, 38

_MS_REC, _MS_PRIVATE, _MS_SLAVE, _MNT_DETACH = 1 << 14, 1 << 18, 1 << 19, 2
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _FSCONFIG_CMD_CREATE = 1, 4, 6
_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _SECCOMP_MODE_FILTER = 22, 24, 2
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_PR_SET_SECUREBITS, _NO_SETUID_FIXUP = 28, 4
_ID_MAPPED = 1 << 20
_NS_GET_USERNS = 0xB701
_CAPABILITY_VERSION_3 = 0x20080522
# The same on every architecture that has a seccomp filter here. The last came with Linux 5.12.
_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 442

_libc = ctypes.CDLL(None, use_errno=True)
_MountAttributes = ctypes.c_uint64 * 4
_CapabilityHeader, _CapabilitySets = ctypes.c_uint32 * 2, ctypes.c_uint32 * 6


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def unshare(flags: int) -> None:
    _call("unshare", "new namespaces", flags)


def join_namespace(descriptor: int) -> None:
    _call("setns", "a box's namespace", descriptor, 0)


def join_owner_of(namespace: int) -> None:
    """Enter the user namespace that owns another namespace. A process with threads can't."""
    join_namespace(fcntl.ioctl(namespace, _NS_GET_USERNS))


def join_user_namespace(pid: int) -> None:
    with open(f"/proc/{pid}/ns/user", "rb") as namespace:
        join_namespace(namespace.fileno())


def separate_mounts() -> None:
    """Enter a new mount namespace, from which no mount spreads to the host's."""
    unshare(CLONE_NEWNS)
    _call("mount", "/", None, "/", None, _MS_REC | _MS_SLAVE, None)


def mount(kind: str, target: str, flags: int, options: str = "") -> None:
    _call("mount", f"{kind} on {target}", kind, target, kind, flags, options)


def unmount(target: str) -> None:
    _call("umount2", target, target, _MNT_DETACH)


def clone_mounts(source: str, attributes: int = 0, id_map: int = 0) -> int:
    """Return a detached copy of the mounts at and below a path, for `attach`.

    Args:
        id_map: From `new_id_map`, to have its files show other owners.
    """
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    tree = _call("syscall", source, _OPEN_TREE, _AT_FDCWD, source, flags)
    wanted = _MountAttributes(attributes | (_ID_MAPPED if id_map else 0), 0, _MS_PRIVATE, id_map)
    flags = _AT_EMPTY_PATH | _AT_RECURSIVE
    _call("syscall", source, _MOUNT_SETATTR, tree, "", flags, wanted, ctypes.sizeof(wanted))
    return tree


def new_id_map(on_disk: tuple[int, int], shown: tuple[int, int]) -> int:
    """Return a user namespace by which a mount shows one uid and gid as another. It takes root."""
    ready, say_ready = os.pipe()
    done, say_done = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.close(say_done)
            unshare(CLONE_NEWUSER)
            os.close(say_ready)
            os.read(done, 1)
        finally:
            os._exit(0)
    try:
        os.close(say_ready)
        os.read(ready, 1)
        for index, name in enumerate(("uid_map", "gid_map")):
            with open(f"/proc/{pid}/{name}", "w") as file:
                file.write(f"{on_disk[index]} {shown[index]} 1")
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        for descriptor in ready, done, say_done:
            os.close(descriptor)
        os.waitpid(pid, 0)


def new_proc() -> int:
    """Return a detached /proc of our process namespace, for `attach`."""
    context = _call("syscall", "/proc", _FSOPEN, "proc", 0)
    _call("syscall", "/proc", _FSCONFIG, context, _FSCONFIG_CMD_CREATE, None, None, 0)
    return _call("syscall", "/proc", _FSMOUNT, context, 0, NO_SUID | NO_DEVICES | NO_EXEC)


def attach(tree: int, target: str) -> None:
    """Mount what is detached, and close it. A link at `target` is covered, not followed."""
    _call("syscall", target, _MOVE_MOUNT, tree, "", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)
    os.close(tree)


def switch_root() -> None:
    """Make the mount at the current directory the root, and let go of all the others."""
    _call("pivot_root", "the new root", ".", ".")
    unmount(".")
    os.chdir("/")


def act_on_files_as(uid: int, gid: int) -> None:
    _libc.setfsgid(gid)
    _libc.setfsuid(uid)


def set_euid_keeping_capabilities(uid: int) -> None:
    prctl(_PR_SET_SECUREBITS, _NO_SETUID_FIXUP)  # which a new user namespace undoes
    os.seteuid(uid)


def prctl(option: int, value: int | str) -> None:
    _call("prctl", "prctl", option, value, 0, 0, 0)


def load_seccomp_filter(program: bytes) -> None:
    wrapped = _FilterProgram(len(program) // 8, program)
    _call("prctl", "seccomp", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.byref(wrapped), 0, 0)


def load_notifying_filter(program: bytes, seccomp_call: int) -> int:
    """Like `load_seccomp_filter`, and return the descriptor that gets its notifications."""
    wrapped = ctypes.byref(_FilterProgram(len(program) // 8, program))
    return _call("syscall", "seccomp", seccomp_call, _SET_MODE_FILTER, _NEW_LISTENER, wrapped)


def bound_capabilities(kept: int) -> None:
    """Let no program that we start have a capability outside this mask."""
    for number in range(64):
        if not kept >> number & 1 and _libc.prctl(_PR_CAPBSET_DROP, ctypes.c_long(number)):
            if ctypes.get_errno() == 22:  # EINVAL: past this kernel's last
                return
            raise _failure("capabilities")


def set_capabilities(kept: int) -> None:
    """Give up the capabilities outside a mask of the first 32."""
    header = _CapabilityHeader(_CAPABILITY_VERSION_3, 0)
    _call("capset", "capabilities", header, _CapabilitySets(kept, kept))


def _call(function: str, subject: str, *arguments: object) -> int:
    """Call the C library. A failure is an OSError whose file name is `subject`."""
    result: int = getattr(_libc, function)(*map(_to_c, arguments))
    if result < 0:
        raise _failure(subject)
    return result


def _to_c(value: object) -> object:
    if isinstance(value, str):
        return os.fsencode(value)
    return ctypes.c_long(value) if isinstance(value, int) else value


def _failure(subject: str) -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), subject)
