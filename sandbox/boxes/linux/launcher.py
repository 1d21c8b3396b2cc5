"""Starting a box as an unprivileged user when the gateway is root.

That user may be unable to reach the boxes' folder or a mount's source, say under /root. So root
first shows them at open paths, in a mount namespace that only boxes have. This is called staging.
"""

import os
import pwd
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from sandbox.boxes.linux.local_process import find_program
from sandbox.boxes.supervisor.place import SYSTEM_PATH
from schemas.config import Mount
from schemas.errors import Unavailable

_CAP_SYS_ADMIN = 21


def unprivileged_ids(user: str, setting: str) -> tuple[int, int] | None:
    """The user and group ids to change to, or None if the gateway is not root."""
    if os.geteuid() != 0:
        return None
    try:
        entry = pwd.getpwnam(user)
    except KeyError:
        entry = None
    if entry is None or entry.pw_uid == 0:
        raise Unavailable(f"{setting} must name a user other than root.")
    return entry.pw_uid, entry.pw_gid


def can_stage() -> bool:
    """Whether this process may make mount namespaces. Root in a container usually may not."""
    found = re.search(rb"^CapEff:\s*(\w+)", Path("/proc/self/status").read_bytes(), re.M)
    return bool(found and int(found[1], 16) >> _CAP_SYS_ADMIN & 1)


class Launcher:
    """What goes before each box's bubblewrap, and the paths that it then finds. Making it blocks.

    Args:
        ids: Whom to run as, or None to stay as we are.
        folder: The folder that holds the boxes' root directories.
    """

    def __init__(
        self, bwrap: str, ids: tuple[int, int] | None, folder: Path, mounts: Sequence[Mount]
    ) -> None:
        self.prefix: list[str] = []
        self.mounts = list(mounts)
        self._folder = folder
        self._namespace: int | None = None
        if ids is None:
            return
        # Both programs that take these also drop every other group. `setpriv` takes twice as long.
        become = [f"--setuid={ids[0]}", f"--setgid={ids[1]}"]
        self.prefix = [find_program("unshare", "util-linux", SYSTEM_PATH), *become]
        if not can_stage():
            return
        self._folder = Path("/mnt", folder.name)
        staging = [bwrap, "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "/mnt"]
        staging += ["--bind", str(folder), str(self._folder)]
        if mounts:  # staged anew for each box, as a source may be replaced
            self.mounts = [replace(m, source=f"/mnt/{index}") for index, m in enumerate(mounts)]
            for mount, staged in zip(mounts, self.mounts, strict=True):
                staging += ["--bind", mount.source, staged.source]
            self.prefix = [*staging, "--", *self.prefix]
        else:  # entering a namespace is much quicker than making one
            self._namespace = _hold_namespace(staging)
            enter = f"--mount=/proc/{os.getpid()}/fd/{self._namespace}"
            self.prefix = [find_program("nsenter", "util-linux", SYSTEM_PATH), enter, *become]

    def path_of(self, root: Path) -> str:
        """Where a box's bubblewrap finds that box's root directory."""
        return str(self._folder / root.name)

    def close(self) -> None:
        if self._namespace is not None:
            os.close(self._namespace)


def _hold_namespace(bwrap_command: list[str]) -> int:
    """Return a descriptor that keeps the mount namespace which a command makes."""
    with subprocess.Popen(
        [*bwrap_command, "--", "/bin/sh", "-c", "echo $$; read _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={},
    ) as holder:
        assert holder.stdout
        said = holder.stdout.readline().strip()
        if not said.isdigit():
            raise Unavailable(f"The boxes' folder could not be mounted: {said}")
        return os.open(f"/proc/{said}/ns/mnt", os.O_RDONLY)
