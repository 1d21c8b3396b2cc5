"""What must be known of an image before boxes start from it, found out by a trial container."""

import io
import tarfile
import time
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct

from sandbox.boxes.providers.base import Place

#: The directories that every box needs.
DIRECTORIES = (Place.workspace, Place.home, "/tmp")


class Findings(Struct):
    """What the probe saw in a container of the image."""

    uid: int
    gid: int
    missing: list[str]
    #: Whether the box's user can make its own workspace and home.
    can_make: bool
    can_use_tmp: bool
    disk_bytes: int


@dataclass(frozen=True)
class ImagePlan:
    """How to start boxes from one image."""

    #: A tar of the directories to add to each container, unless it needs none.
    directories: bytes | None
    volumes: list[str]
    #: Where the host's own directories are, in a box.
    mounted: list[str]
    has_quota: bool


def directories_to_add(found: Findings, mounted: Iterable[str]) -> bytes | None:
    """Pack the directories that the box needs and can't make. None saves a request."""
    modes = {} if found.can_make else dict.fromkeys(found.missing, 0o755)
    if not found.can_use_tmp:
        modes["/tmp"] = 0o1777
    paths = sorted(modes.keys() - set(mounted))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in paths:
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.type, entry.mode, entry.mtime = tarfile.DIRTYPE, modes[path], int(time.time())
            entry.uid, entry.gid = found.uid, found.gid  # git refuses another user's directory
            tar.addfile(entry)
    return archive.getvalue() if paths else None
