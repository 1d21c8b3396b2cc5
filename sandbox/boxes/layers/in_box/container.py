"""Turning a privileged process into the confined process 1 of a box.

The layers are not to be trusted: an image or an earlier box may have put a symbolic link anywhere.
So all that comes from the host is first copied as detached mounts. Then the root is switched, and
only after that is any path of the box looked at, when it can no longer lead outside.
"""

from __future__ import annotations

import _socket as socket
import fcntl
import os
import resource
import sys
from contextlib import suppress

from sandbox.boxes.network.in_box import capture

from . import set_id, syscalls
from .runtime import make_mount_point
from .syscalls import NO_DEVICES, NO_EXEC, NO_SUID, READ_ONLY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypedDict

    class Plan(TypedDict):
        """How to make one box. Paths are the host's, but for the targets."""

        #: Files in which to write 0, to join its cgroups.
        cgroups: list[str]
        #: Where `upper`, `work` and the `files` go. For a box with no layers, its empty root.
        top: str
        #: The read-only layers, topmost first. None makes no overlay.
        lowers: list[str] | None
        overlay_options: str
        #: A last layer, with the mount points, which would otherwise count as the box's changes.
        #: It is made if it is absent, with these directories and their modes, these links, and
        #: these files and their content. A box with no layers gets them in its root.
        base: str
        directories: dict[str, int]
        links: dict[str, str]
        default_files: dict[str, str]
        #: For each mount: its source, its target, and whether it is writable.
        mounts: list[tuple[str, str, bool]]
        #: By source: the ids whose files are to be `owner`'s there, if the source is one of them.
        mapped_owners: dict[str, tuple[int, int]]
        #: What to hide, wherever a mount would show it.
        hidden: list[str]
        #: The content of files that cover those of the layers, by target.
        files: dict[str, str]
        shared_memory_options: str
        hostname: str
        #: The `uid_map` and `gid_map` of its user namespace. If there are two, the first is of one
        #: around that, in which RLIMIT_NPROC counts the processes of all its users together.
        user_maps: list[dict[str, str]]
        #: Who owns the outermost, if not the zygote's user. Linux charges that user for the box's
        #: inotify instances and watches, queued signals and locked memory.
        namespace_owner: int | None
        #: The uid and gid of process 1, in the box and as the zygote sees them.
        user: tuple[int, int]
        owner: tuple[int, int]
        #: Whether it has the gateway's supplementary groups, which may be what opens a mount.
        keeps_groups: bool
        #: A mask. With none, set-uid programs gain nothing either.
        capabilities: int
        #: For each resource: its limit, and whether that is also the hard one.
        rlimits: dict[int, tuple[int, bool]]
        seccomp_filter: bytes
        #: If the filter notifies: the number of the call `seccomp`, and what `set_id.serve` takes.
        notifying: tuple[int, dict[tuple[int, int], str]] | None


_OTHER_NAMESPACES = (
    syscalls.CLONE_NEWUSER
    | syscalls.CLONE_NEWNET
    | syscalls.CLONE_NEWUTS
    | syscalls.CLONE_NEWIPC
    | syscalls.CLONE_NEWCGROUP
)
_CAP_SYS_PTRACE, _INT_BYTES = 19, 4
_READ_ONLY_IN_PROC = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus")
_SIOCSIFFLAGS, _LOOPBACK_UP = 0x8914, b"lo".ljust(16, b"\0") + b"\1\1".ljust(24, b"\0")


def make_id_maps(plan: Plan) -> dict[str, int]:
    """Return what shows the plan's `mapped_owners`, by source. Call it outside the box."""
    return {
        source: syscalls.new_id_map(ids, plan["owner"])
        for source, ids in plan["mapped_owners"].items()
        if os.stat(source).st_uid == ids[0]
    }


def enter(
    plan: Plan, id_maps: dict[str, int], wait_for_ids: Callable[[], None], network: int
) -> None:
    """Confine this process, which is the first of its namespace. It keeps descriptors 0 to 2.

    Args:
        wait_for_ids: Returns once our new user namespace has the next of the plan's `user_maps`.
        network: The socket on which the gateway awaits its sockets in the box's network.
    """
    os.setsid()
    umask = os.umask(0o022)
    settings = _switch_root(plan, id_maps)
    os.umask(umask)
    if not plan["keeps_groups"]:
        with suppress(PermissionError):  # an ordinary user with no subordinate ids can't
            os.setgroups([])
    if plan["namespace_owner"]:
        with suppress(OSError):  # in a container, the id may not exist
            syscalls.set_euid_keeping_capabilities(plan["namespace_owner"])
    if len(plan["user_maps"]) > 1:
        syscalls.unshare(syscalls.CLONE_NEWUSER)
        wait_for_ids()
        _become(plan["user"])
        _set_rlimits(plan)  # a new namespace is held to the limit of its maker
    # The mount namespace stays the zygote's user's, so the box has no say over any mount.
    syscalls.unshare(_OTHER_NAMESPACES)
    wait_for_ids()
    socket.sethostname(plan["hostname"])
    connection = socket.socket()
    fcntl.ioctl(connection.fileno(), _SIOCSIFFLAGS, _LOOPBACK_UP)
    connection.close()
    capture.limit_user_namespace(settings)
    capture.set_up(socket.socket(fileno=network), settings)  # type: ignore[arg-type]
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    _give_up_privileges(plan)
    os.environ.clear()


def write_file(path: str, content: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.write(descriptor, content.encode())
    finally:
        os.close(descriptor)


def _switch_root(plan: Plan, id_maps: dict[str, int]) -> int:
    """Make the box's mounts, and leave the host's. Return a /proc/sys that may be written."""
    syscalls.separate_mounts()
    dev = syscalls.clone_mounts(".", READ_ONLY | NO_SUID)  # the zygote lives in the template
    syscalls.unmount(".")  # or no folder that holds it could have its ids mapped
    proc = syscalls.new_proc()
    settings = os.open("sys", os.O_PATH, dir_fd=proc)
    is_directory = dict.fromkeys(plan["files"], False)
    is_directory.update((target, os.path.isdir(source)) for source, target, _ in plan["mounts"])
    mapped = {}
    for source in sorted(id_maps):
        with suppress(OSError):  # not every filesystem can map ids
            mapped[os.path.realpath(source)] = syscalls.clone_mounts(source, 0, id_maps[source])
    if plan["lowers"] is None:
        trees = []
        syscalls.attach(syscalls.clone_mounts(plan["top"], NO_SUID | NO_DEVICES), plan["top"])
        _lay_out(plan["top"], plan, is_directory)
    else:
        trees = [(syscalls.clone_mounts(path, NO_SUID), to) for path, to in _prepare_top(plan)]
        if not os.path.exists(plan["base"]):
            _make_base(plan, is_directory)
        _mount_overlay(plan, plan["lowers"])
    for source, tree in mapped.items():
        syscalls.attach(tree, source)
    # Hidden at the source: in the box, a link could lead the cover astray.
    for path in filter(os.path.exists, plan["hidden"]):
        if os.path.isdir(path):
            syscalls.mount("tmpfs", path, READ_ONLY)
        else:
            syscalls.attach(syscalls.clone_mounts("/dev/null", NO_DEVICES), path)
    for source, target, writable in plan["mounts"]:
        attributes = NO_SUID | NO_DEVICES | (0 if writable else READ_ONLY)
        trees.append((syscalls.clone_mounts(source, attributes), target))
    syscalls.switch_root()

    syscalls.attach(dev, "/dev")
    syscalls.mount("devpts", "/dev/pts", NO_SUID | NO_EXEC, "newinstance,ptmxmode=666,mode=620")
    syscalls.mount("tmpfs", "/dev/shm", NO_SUID | NO_DEVICES, plan["shared_memory_options"])
    in_proc = [(tree, target) for tree, target in trees if target.startswith("/proc/")]
    for tree, target in (each for each in trees if each not in in_proc):
        path = target
        if not os.path.exists(path) or os.path.islink(path):
            path = path if path in plan["files"] else os.path.realpath(path)
            syscalls.act_on_files_as(*plan["owner"])
            make_mount_point(path, is_directory[target])
            syscalls.act_on_files_as(0, 0)
        syscalls.attach(tree, path)
    syscalls.attach(proc, "/proc")  # late, as its links lead to whatever we have open
    for tree, target in in_proc:
        syscalls.attach(tree, target)
    if plan["capabilities"]:  # no other box could write there
        for path in filter(os.path.exists, _READ_ONLY_IN_PROC):
            syscalls.attach(syscalls.clone_mounts(path, READ_ONLY), path)
    if plan["seccomp_filter"] and os.path.exists("/proc/keys"):  # it lists the gateway's user's
        syscalls.attach(syscalls.clone_mounts("/dev/null"), "/proc/keys")
    return settings


def _prepare_top(plan: Plan) -> list[tuple[str, str]]:
    """Make what the top directory lacks. Return the path and target of each of the plan's files."""
    top, mounts = plan["top"], []
    # Root in the box can make set-uid programs, which no user of the host may reach.
    os.chown(top, 0, 0)
    os.chmod(top, 0o700)
    for path in f"{top}/upper", f"{top}/work":
        if not os.path.exists(path):
            os.mkdir(path)
            os.chown(path, *plan["owner"])
    for target, content in plan["files"].items():
        path = f"{top}/{os.path.basename(target)}"
        if os.path.exists(path):
            os.unlink(path)
        write_file(path, content)
        os.chown(path, *plan["owner"])
        os.utime(path, (0, 0))  # by which a checkpoint tells whether the box has written to it
        mounts.append((path, target))
    return mounts


def _make_base(plan: Plan, is_directory: dict[str, bool]) -> None:
    draft = f"{plan['base']}-{os.urandom(8).hex()}"
    os.mkdir(draft, 0o700)
    os.chown(draft, *plan["owner"])
    _lay_out(draft, plan, is_directory)
    with suppress(OSError):  # another box was quicker. The draft goes with the gateway's folder.
        os.rename(draft, plan["base"])


def _lay_out(root: str, plan: Plan, is_directory: dict[str, bool]) -> None:
    """Enter an empty directory of the owner's, and make the mount points and the rest in it."""
    os.chdir(root)
    syscalls.act_on_files_as(*plan["owner"])
    for path in plan["directories"]:
        make_mount_point(f".{path}", is_directory=True)
    links = tuple(f"{path}/" for path in plan["links"])
    for target in is_directory:
        path = os.path.normpath(target)
        if not path.startswith(links):  # a link is followed only once the root is the box's
            with suppress(NotADirectoryError):  # the box's start will fail, and say so
                make_mount_point(f".{path}", is_directory[target])
    for path, destination in plan["links"].items():
        if not os.path.lexists(f".{path}"):
            os.symlink(destination, f".{path}")
    for path, content in plan["default_files"].items():
        if not os.path.lexists(f".{path}"):
            write_file(f".{path}", content)
    for path, mode in plan["directories"].items():
        os.chmod(f".{path}", mode)
    syscalls.act_on_files_as(0, 0)


def _mount_overlay(plan: Plan, layers: list[str]) -> None:
    """Mount the box's root over its top directory, and make that the current one."""
    top = plan["top"]
    # Named by descriptor, hundreds of layers fit in the one page of options, and show no path.
    paths = [f"{top}/upper", f"{top}/work", *layers, plan["base"]]
    upper, work, *lowers = (str(os.open(path, os.O_PATH | os.O_DIRECTORY)) for path in paths)
    os.chdir("/proc/self/fd")
    options = f"upperdir={upper},workdir={work},lowerdir={':'.join(lowers)}"
    syscalls.mount("overlay", top, NO_DEVICES, f"{options},{plan['overlay_options']}")
    os.chdir(top)


def _set_rlimits(plan: Plan) -> None:
    for kind, (limit, is_hard) in plan["rlimits"].items():
        resource.setrlimit(kind, (limit, limit if is_hard else resource.getrlimit(kind)[1]))


def _become(user: tuple[int, int]) -> None:
    uid, gid = user
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def _give_up_privileges(plan: Plan) -> None:
    _set_rlimits(plan)
    if not plan["capabilities"]:
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    if plan["notifying"]:
        _load_notifying_filter(plan, *plan["notifying"])
    elif plan["seccomp_filter"]:
        syscalls.load_seccomp_filter(plan["seccomp_filter"])
    syscalls.bound_capabilities(plan["capabilities"])
    _become(plan["user"])
    syscalls.set_capabilities(plan["capabilities"])
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 1)  # or shells could not open our descriptors


def _load_notifying_filter(plan: Plan, number: int, calls: dict[tuple[int, int], str]) -> None:
    """Fork the process that answers the filter, and only then load that."""
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            ours.close()
            os.closerange(0, 3)
            _become(plan["user"])
            # It reads its callers' memory by this one, which also keeps them from tracing it.
            syscalls.set_capabilities(plan["capabilities"] | 1 << _CAP_SYS_PTRACE)
            _, rights, _, _ = theirs.recvmsg(1, socket.CMSG_SPACE(_INT_BYTES))
            set_id.serve(int.from_bytes(rights[0][2], sys.byteorder), calls)
        finally:
            os._exit(0)
    listener = syscalls.load_notifying_filter(plan["seccomp_filter"], number)
    rights_to_send = listener.to_bytes(_INT_BYTES, sys.byteorder)
    ours.sendmsg([b"\n"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights_to_send)])
    os.close(listener)
    ours.close()
    theirs.close()
