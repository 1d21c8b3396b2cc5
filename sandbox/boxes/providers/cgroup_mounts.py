"""Where this process's own cgroups are, from the text of two files in /proc/self."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePath

CONTROLLERS = frozenset({"memory", "pids", "cpu"})


@dataclass(frozen=True)
class OwnCgroup:
    directory: Path
    version: int
    #: For v2, those that v1 has left to it. Its parent may not have passed them all down.
    controllers: frozenset[str]


def own_cgroups(memberships: str, mountinfo: str) -> list[OwnCgroup]:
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
