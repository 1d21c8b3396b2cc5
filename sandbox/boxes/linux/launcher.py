"""Starting a jail on this host, as an unprivileged user if the gateway is root.

That user may be unable to reach the boxes' folder or a mount's source, say under /root. So root
first shows them at open paths, in a mount namespace that only boxes have. This is called staging.
"""

import os
import re
import subprocess
from pathlib import Path

from msgspec.structs import replace

from sandbox.boxes.linux.jail import HostFacts, Jail
from sandbox.boxes.linux.local_process import find_program
from sandbox.boxes.linux.map_root import mapping_root
from sandbox.in_box import SYSTEM_PATH
from schemas.errors import Unavailable

_CAP_SYS_ADMIN = 21


def can_stage() -> bool:
    """Whether this process may make mount namespaces. Root in a container usually may not."""
    found = re.search(rb"^CapEff:\s*(\w+)", Path("/proc/self/status").read_bytes(), re.M)
    return bool(found and int(found[1], 16) >> _CAP_SYS_ADMIN & 1)


class Launcher:
    """Makes the whole command that starts a `Jail` here. Making a launcher blocks.

    Args:
        ids: Whom to run as, from `HostFacts.unprivileged_ids`. None stays as we are.
        folder: The parent of the jails' root directories, if they have such. It is staged once,
            as entering a namespace is much quicker than making one. `close` releases it.
    """

    def __init__(
        self, host: HostFacts, ids: tuple[int, int] | None, folder: Path | None = None
    ) -> None:
        self._bwrap = host.require_bwrap()
        self._folder = folder
        self._ids = ids
        self._stages = ids is not None and can_stage()
        self._leave_root: list[str] = []
        self._namespace: int | None = None
        if ids is None:
            return
        # Both programs that take these also drop every other group. `setpriv` takes twice as long.
        become = [f"--setuid={ids[0]}", f"--setgid={ids[1]}"]
        self._leave_root = [find_program("unshare", "util-linux", SYSTEM_PATH), *become]
        if folder and self._stages:
            nsenter = find_program("nsenter", "util-linux", SYSTEM_PATH)
            self._namespace = _hold_namespace(self._staging({}))
            self._enter = [nsenter, f"--mount=/proc/{os.getpid()}/fd/{self._namespace}", *become]

    def argv(self, jail: Jail) -> list[str]:
        """The jail's own command, behind whatever stages its paths and leaves root."""
        if not self._stages:
            if self._ids and any(mount.map_root for mount in jail.mounts):
                raise Unavailable(
                    "A folder of root's can't be given to the box (map_root), as the gateway lacks "
                    "CAP_SYS_ADMIN. Give the folder to another user."
                )
            return [*self._leave_root, *jail.argv()]
        if jail.root and self._folder:
            root = Path("/mnt", Path(jail.root).relative_to(self._folder.parent))
            jail = replace(jail, root=str(root))
        if self._namespace is not None and not jail.mounts:
            return [*self._enter, *jail.argv()]
        # Mounts are staged anew for each jail, as a source may have been replaced.
        sources = {f"/mnt/{index}": mount.source for index, mount in enumerate(jail.mounts)}
        staged = [
            replace(mount, source=path, target=mount.target or mount.source)
            for path, mount in zip(sources, jail.mounts, strict=True)
        ]
        assert self._ids
        mapping = mapping_root([mount.source for mount in staged if mount.map_root], self._ids)
        return [
            *self._staging(sources),
            *mapping,
            *self._leave_root,
            *replace(jail, mounts=staged).argv(),
        ]

    def close(self) -> None:
        if self._namespace is not None:
            os.close(self._namespace)

    def _staging(self, sources: dict[str, str]) -> list[str]:
        """A prefix that shows the folder, and each of `sources` at its key, below a new /mnt."""
        argv = [self._bwrap, "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "/mnt"]
        if self._folder:
            argv += ["--bind", str(self._folder), f"/mnt/{self._folder.name}"]
        for path, source in sources.items():
            argv += ["--bind", source, path]
        return [*argv, "--"]


def _hold_namespace(staging: list[str]) -> int:
    """Return a descriptor that keeps the mount namespace which `staging` makes."""
    with subprocess.Popen(
        [*staging, "/bin/sh", "-c", "echo $$; read _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={},
    ) as holder:
        assert holder.stdout
        answer = holder.stdout.readline().strip()
        if not answer.isdigit():
            raise Unavailable(f"The boxes' folder could not be mounted: {answer}")
        return os.open(f"/proc/{answer}/ns/mnt", os.O_RDONLY)
