"""This process's own cgroups: where they are, their memory, and whether they may be divided."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

CONTROLLERS = frozenset({"memory", "pids", "cpu"})

#: Exists where systemd is process 1, as sd_booted(3) says.
_SYSTEMD_IS_RUNNING = Path("/run/systemd/system")
_SYSTEMCTL_TIMEOUT = 10


@dataclass(frozen=True)
class OwnCgroup:
    directory: Path
    version: int
    #: For v2, those that v1 has left to it. Its parent may not have passed them all down.
    controllers: frozenset[str]


def own_cgroups() -> list[OwnCgroup]:
    """This process's cgroups, which are none on another system than Linux. This blocks."""
    return parse_cgroups(_about_self("cgroup"), _about_self("mountinfo"))


def parse_cgroups(memberships: str, mountinfo: str) -> list[OwnCgroup]:
    """Return one for each mounted hierarchy that may have one of CONTROLLERS.

    Args:
        memberships: The text of /proc/self/cgroup.
        mountinfo: The text of /proc/self/mountinfo.
    """
    rows = [line.split(":", 2) for line in memberships.splitlines()]
    in_v1 = {name for _, names, _ in rows for name in names.split(",")}
    found = []
    for _, names, path in rows:
        controllers = CONTROLLERS & set(names.split(",")) if names else CONTROLLERS - in_v1
        if controllers and (directory := _mounted_at(PurePath(path), names, mountinfo)):
            found.append(OwnCgroup(directory, 1 if names else 2, controllers))
    return found


def memory_ceiling(cgroups: list[OwnCgroup]) -> int:
    """The bytes that this process and its children may use: the host's, or a container's."""
    return min([_host_bytes(), *memory_limits(cgroups).values()])


def memory_limits(cgroups: list[OwnCgroup]) -> dict[Path, int]:
    """The cgroups around this process that allow less memory than the host has, and their bytes."""
    limits = {}
    for own in cgroups:
        name = "memory.max" if own.version == 2 else "memory.limit_in_bytes"
        for directory in (own.directory, *own.directory.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits[directory] = int((directory / name).read_text())
    total = _host_bytes()
    return {directory: limit for directory, limit in limits.items() if limit < total}


def why_not_divisible(own: OwnCgroup) -> str | None:
    """Say why no cgroups may be made below this one, though it may be writable. This blocks.

    systemd manages every v2 cgroup that it has not delegated. It may undo changes there, and it
    stops such a service as a whole when the kernel kills any of its processes for lack of memory.
    """
    if own.version == 1 or not _SYSTEMD_IS_RUNNING.is_dir():
        return None
    for cgroup in (own.directory, *own.directory.parents):
        if cgroup.suffix in (".service", ".scope"):
            return None if _is_delegated(cgroup) else f"systemd has not delegated {cgroup.name}"
        if cgroup.suffix == ".slice":
            break
    return f"{own.directory} belongs to systemd"


def why_controllers_are_missing(own: OwnCgroup) -> str | None:
    """Say which controllers a v2 cgroup's parent has kept from it, and the cure. This blocks."""
    if own.version == 1:
        return None
    missing = own.controllers - set((own.directory / "cgroup.controllers").read_text().split())
    if not missing:
        return None
    names = " ".join(sorted(missing))
    if _is_under_user_manager(own.directory):  # before systemd 252, it gets no `cpu`
        cure = f"add `Delegate={names}` with `sudo systemctl edit user@.service`, and log in again"
    else:
        cure = "enable that in cgroup.subtree_control of each cgroup above it"
    return f"{own.directory} was not given {names}: {cure}"


def _host_bytes() -> int:
    import psutil  # only here, as workers import this module too

    return psutil.virtual_memory().total


def _about_self(name: str) -> str:
    file = Path("/proc/self", name)
    return os.fsdecode(file.read_bytes()) if file.exists() else ""


def _is_delegated(unit: Path) -> bool:
    with suppress(OSError):  # only the system's manager sets this mark, from systemd 251 on
        if os.getxattr(unit, "user.delegate") == b"1":
            return True
    manager = "--user" if _is_under_user_manager(unit) else "--system"
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    with suppress(OSError, subprocess.TimeoutExpired):
        shown = subprocess.run(
            ["systemctl", manager, "show", "--property=Delegate", "--", unit.name],
            env={"PATH": os.environ.get("PATH", os.defpath), "XDG_RUNTIME_DIR": runtime},
            capture_output=True,
            timeout=_SYSTEMCTL_TIMEOUT,
        )
        return shown.stdout.strip() == b"Delegate=yes"
    return False


def _is_under_user_manager(cgroup: Path) -> bool:
    return any(parent.match("user@*.service") for parent in cgroup.parents)


def _mounted_at(cgroup: PurePath, names: str, mountinfo: str) -> Path | None:
    if ".." in cgroup.parts:  # it is outside our cgroup namespace
        return None
    for line in reversed(mountinfo.splitlines()):  # a later mount may cover an earlier one
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if names:
            wanted = kind == "cgroup" and set(names.split(",")) <= set(options.split(","))
        else:
            wanted = kind == "cgroup2"
        root, point = map(_unescape, mount.split(" ")[3:5])
        if wanted and cgroup.is_relative_to(root):
            return Path(point, cgroup.relative_to(root))
    return None


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
