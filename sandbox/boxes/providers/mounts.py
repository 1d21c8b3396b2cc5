"""`box.mounts`, for providers whose boxes run on the gateway's own host."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sandbox.config import ConfigFile
from schemas.config import Mount


def local_mounts(file: ConfigFile) -> list[Mount]:
    """The mounts with both paths absolute. Raises ConfigError at one that can't be made."""
    mounts = []
    for index, mount in enumerate(file.config.box.mounts):
        source = os.path.normpath(file.resolve(mount.source))
        if not os.path.exists(source):
            raise file.error(("box", "mounts", index, "source"), f"{source} does not exist")
        if not (mount.target or source).startswith("/"):
            raise file.error(("box", "mounts", index, "target"), "must be an absolute path")
        mounts.append(replace(mount, source=source, target=mount.target or source))
    return mounts


def secret_files(file: ConfigFile, mounts: Sequence[Mount]) -> dict[str, str]:
    """Where the configuration and the TLS key would show in a box, and their paths on the host."""
    tls = file.config.server.tls
    return paths_in_box([file.path, *([file.resolve(tls.key)] if tls else [])], mounts)


def paths_in_box(paths: Sequence[Path], mounts: Sequence[Mount]) -> dict[str, str]:
    """Where some paths of the host would show in a box through its mounts, and their sources."""
    return {
        str(Path(mount.target or "", real.relative_to(source))): str(real)
        for real in (path.resolve() for path in paths)
        for mount in mounts
        if real.is_relative_to(source := Path(mount.source).resolve())
    }


def identify(paths: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """The identity of the file at each path. A bind mount keeps that file if it is replaced."""
    found: dict[str, tuple[int, ...]] = {}
    for path in paths:
        with suppress(OSError):
            entry = os.stat(path)
            # A new file may reuse the inode number of the one that it replaces.
            changed = 0 if stat.S_ISDIR(entry.st_mode) else entry.st_ctime_ns
            found[path] = (entry.st_dev, entry.st_ino, changed)
    return found
