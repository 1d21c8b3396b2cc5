"""Starting a box by asking a zygote to fork one.

A fork is ready far sooner than a new Python, and shares most of its memory with all the others. It
is also the only way to start on layers. bubblewrap mounts no overlay before 0.11, and it follows
the links in a root that others have written while the host's files are still in reach.
"""

import itertools
import marshal
import random
import resource
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import anyio
from anyio.abc import UNIXSocketStream

from sandbox.boxes.layers.ids import ID_COUNT, IdRange, format_map
from sandbox.boxes.layers.zygote_process import Zygote
from sandbox.boxes.limits import FILES_PER_MB
from sandbox.boxes.linux.jail import IDENTITY_FILES, SHARED_MEMORY_SHARE, STANDARD_DIRECTORIES, Jail
from sandbox.boxes.linux.local_process import LocalProcess, open_stdio
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.boxes.linux.seccomp import Filters
from sandbox.concurrency.background import Background
from schemas.config import MIB
from schemas.errors import OverLimit, Unavailable

if TYPE_CHECKING:
    from sandbox.boxes.layers.in_box.container import Plan

#: Linux stacks 500, and one holds the mount points.
MAX_LAYERS = 499

_OLDEST_KERNEL = (5, 12)
#: Docker's, less MKNOD and NET_RAW, which would be of no use. With SYS_RESOURCE the supervisor can
#: restrict every user's writes to a full disk. All hold only within the box's user namespace.
_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "SYS_CHROOT": 18,
    "SYS_RESOURCE": 24,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
_RLIMITS = {"-d": resource.RLIMIT_DATA, "-f": resource.RLIMIT_FSIZE, "-u": resource.RLIMIT_NPROC}
_DIRECTORIES = {"/dev": 0o755, "/proc": 0o555, "/etc": 0o755, "/tmp": 0o1777}
_CPUS = "/sys/devices/system/cpu"
#: The files of an image that describe the machine which built it.
_NETWORK_FILES = ("/etc/hosts", "/etc/resolv.conf")
#: For an image that lacks them. Git won't commit for a user who has no full name.
_DEFAULT_FILES = {"/etc/gitconfig": "[user]\n\tname = agent\n"}


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The layers of a box's root."""

    #: Read-only directories in overlayfs's format, topmost first.
    lowers: Sequence[Path] = ()
    #: Whether they are a whole system, with root and other users. If not, the box is a default one:
    #: it has one user, and the host's system directories are mounted over the layers.
    is_image: bool = False
    #: A directory that outlives the box, and keeps its changes in `upper`. None makes a new one.
    top: Path | None = None


@dataclass(kw_only=True)
class ForkedBox(LocalProcess):
    """A box's monitor, and the stream to its supervisor."""

    #: The modules that the supervisor has from the zygote.
    loaded: frozenset[str]
    #: Where the box sends the gateway's sockets in its network.
    network: socket.socket


class LayerLauncher:
    """Forks boxes, with layers or without. Those from images have a zygote of their own.

    Args:
        folder: The gateway's folder of boxes.
        default_ids: Whom default boxes run as, if not the gateway's own user.
    """

    def __init__(
        self,
        ids: IdRange,
        folder: Path,
        default_ids: tuple[int, int] | None,
        filters: Filters,
        background: Background,
    ) -> None:
        self._ids, self._folder = ids, folder
        self._default_ids, self._default_owner = default_ids, default_ids or (0, 0)
        self._filters = filters
        self._host_zygote = Zygote("host", ids, folder, background)
        self._image_zygote = Zygote("images", ids, folder, background)
        #: The directory that holds each set of mount points.
        self._bases: dict[tuple[object, ...], Path] = {}
        self._numbers = itertools.count(1)

    def problem(self, kernel: tuple[int, int]) -> str | None:
        """Why no box can be forked here, as far as is known without trying."""
        return "The zygote needs Linux 5.12." if kernel < _OLDEST_KERNEL else self._ids.problem

    @asynccontextmanager
    async def run(
        self, jail: Jail, stack: Stack | None, group: ResourceGroup, hidden: Sequence[str]
    ) -> AsyncIterator[ForkedBox]:
        """Run a supervisor as `jail` describes, with `jail.root` as the top of the stack.

        At the end of the block, the box has gone.

        Args:
            stack: None makes `jail.root`, which must be empty, the box's whole root.
            hidden: The host's paths that no mount may show.
        """
        if problem := self.problem(jail.host.kernel):
            raise Unavailable(problem)
        plan = marshal.dumps(cast(Any, self._plan(jail, stack, group, hidden)), 4)
        parent = self._image_zygote if stack and stack.is_image else self._host_zygote
        async with AsyncExitStack() as ours:
            with ExitStack() as theirs:
                try:
                    stream, stderr, their_ends = open_stdio(ours, theirs)
                    network, network_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
                    ours.enter_context(network)
                    theirs.enter_context(network_end)
                    near, far = socket.socketpair()
                except OSError as error:
                    raise Unavailable(f"The box could not start: {error}") from None
                theirs.enter_context(far)
                control = await ours.enter_async_context(await UNIXSocketStream.from_socket(near))
                descriptors = [*their_ends, far.fileno(), network_end.fileno()]
                await parent.fork(descriptors, has_mounts=bool(jail.mounts))
            ours.push_async_callback(_end_box, control)
            process = ForkedBox(0, stream, stderr, loaded=parent.loaded, network=network)
            try:
                await control.send(b"%9d%s" % (len(plan), plan))
                process.pid = int(await control.receive())
            except (anyio.EndOfStream, anyio.BrokenResourceError):
                cause = await process.startup_error() or "the zygote has ended"
                raise Unavailable(f"The box could not start: {cause}") from None
            yield process

    def _plan(
        self, jail: Jail, stack: Stack | None, group: ResourceGroup, hidden: Sequence[str]
    ) -> "Plan":
        has_layers, stack = stack is not None, stack or Stack()
        # An image may have the same layer twice, which Linux refuses. The lower one never shows.
        lowers = list(dict.fromkeys(map(str, stack.lowers)))
        if len(lowers) > MAX_LAYERS:
            raise OverLimit(f"A box can have {MAX_LAYERS} layers, and this has {len(lowers)}.")
        mounts = [(m.source, m.target or m.source, m.writable) for m in jail.mounts]
        files: dict[str, str] = {}
        links: dict[str, str] = {}
        mapped = {m.source: (0, 0) for m in jail.mounts if m.map_root}
        if stack.is_image:
            user, owner = (0, 0), (self._ids.offset, self._ids.offset)
            mapped = {m.source: self._default_owner for m in jail.mounts} | mapped
            mounts = [*((path, path, False) for path in jail.host.paths if path == _CPUS), *mounts]
            uid_map = gid_map = self._ids.image_map
            directories = _DIRECTORIES | {"/sys": 0o555}
            files = {path: IDENTITY_FILES.get(path, "") for path in _NETWORK_FILES}
            files["/etc/hostname"] = f"{jail.hostname}\n"
        else:
            user, owner = jail.user, self._default_owner
            uid_map, gid_map = [(user[0], owner[0], 1)], [(user[1], owner[1], 1)]
            directories = _DIRECTORIES | dict.fromkeys(STANDARD_DIRECTORIES, 0o755)
            bound = jail.host.bound_paths
            mounts = [*((path, path, False) for path in bound), *mounts]
            links = {path: jail.host.links[path] for path in jail.host.paths if path not in bound}
            links |= jail.standard_links
        base = (stack.is_image, *mounts)
        if base not in self._bases:
            self._bases[base] = self._folder / f"base-{next(self._numbers)}"
        options = [
            "index=off,metacopy=off",
            "redirect_dir=on" if self._ids.is_privileged else "userxattr",
            # Or the end of each box would wait for the whole filesystem to reach the disk.
            *([] if stack.top else ["volatile"]),
        ]
        rlimits = dict(map(_parse_ulimit, jail.ulimits))
        user_maps = [{"uid_map": format_map(uid_map), "gid_map": format_map(gid_map)}]
        if stack.is_image and resource.RLIMIT_NPROC in rlimits:
            unchanged = format_map([(first, first, count) for first, _, count in uid_map])
            user_maps.append({"uid_map": unchanged, "gid_map": unchanged})
        assert jail.root and jail.tmpfs_mb
        shared_bytes = jail.tmpfs_mb * MIB // SHARED_MEMORY_SHARE
        shared_files = (group.limits.memory_mb or 0) * FILES_PER_MB // SHARED_MEMORY_SHARE
        seccomp_filter, notifying = self._filters.for_box(jail.mounts), None
        if stack.is_image and self._filters.notifying and any(m.writable for m in jail.mounts):
            seccomp_filter, notifying = self._filters.notifying, self._filters.notified
        own_id = self._ids.offset + ID_COUNT + random.randrange(ID_COUNT)
        return {
            "cgroups": group.join_files,
            "top": jail.root,
            "lowers": lowers if has_layers else None,
            "overlay_options": ",".join(options),
            "base": str(self._bases[base]),
            "directories": directories,
            "links": links,
            "default_files": _DEFAULT_FILES if stack.is_image else {},
            "mounts": mounts,
            "mapped_owners": mapped if self._ids.is_privileged else {},
            "hidden": list(hidden),
            "files": files,
            "shared_memory_options": f"size={shared_bytes},nr_inodes={shared_files}",
            "hostname": jail.hostname,
            "user_maps": user_maps,
            "namespace_owner": own_id if self._ids.is_privileged else None,
            "user": user,
            "owner": owner,
            "keeps_groups": not (stack.is_image or self._default_ids),
            "capabilities": sum(1 << bit for bit in _CAPABILITIES.values() if stack.is_image),
            "rlimits": rlimits,
            "seccomp_filter": seccomp_filter,
            "notifying": notifying,
        }


async def _end_box(control: UNIXSocketStream) -> None:
    with anyio.CancelScope(shield=True), suppress(OSError, anyio.BrokenResourceError):
        await control.send_eof()
        async for _ in control:
            pass


def _parse_ulimit(options: str) -> tuple[int, tuple[int, bool]]:
    *softness, flag, amount = options.split()
    return _RLIMITS[flag], (int(amount) * (1 if flag == "-u" else 1024), not softness)
