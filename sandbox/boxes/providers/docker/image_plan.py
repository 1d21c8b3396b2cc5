"""What must be known of an image before boxes start from it, found out by a trial container."""

import io
import tarfile
import time
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct

from sandbox.boxes.providers.base import Place

_NEEDED = (Place.workspace, Place.home, "/tmp")
#: Prints a `Findings`. Only the image knows what a user's name means.
TRIAL = f"""\
import json, os
root = os.statvfs("/")
print(json.dumps(dict(
    uid=os.getuid(),
    gid=os.getgid(),
    missing=[path for path in {_NEEDED} if not os.path.lexists(path)],
    can_make=all(os.access(path, os.W_OK) for path in ("/", "/home")),
    can_use_tmp=os.access("/tmp", os.W_OK),
    disk_bytes=root.f_blocks * root.f_frsize,
)))"""


class Findings(Struct):
    uid: int
    gid: int
    missing: list[str]
    #: Whether the box's user can make its own workspace and home.
    can_make: bool
    can_use_tmp: bool
    disk_bytes: int


@dataclass(frozen=True)
class ImagePlan:
    #: A tar of the directories to add to each container, unless it needs none.
    directories: bytes | None
    volumes: list[str]
    has_quota: bool


def directories_to_add(found: Findings, mounted: Iterable[str]) -> bytes | None:
    """Pack those that the box needs and can't make. Adding any slows a box's start."""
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
