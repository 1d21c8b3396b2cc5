"""`box.mounts`: checking them, and keeping boxes from changing what they show."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sandbox.config import ConfigFile
from schemas.config import Mount


def local_mounts(file: ConfigFile) -> list[Mount]:
    """The mounts to make, with both paths absolute. Raises ConfigError at one that can't be."""
    mounts = []
    for index, mount in enumerate(file.config.box.mounts):
        source = os.path.normpath(file.resolve(mount.source))
        if not os.path.exists(source):
            raise file.error(("box", "mounts", index, "source"), f"{source} does not exist")
        if not (mount.target or source).startswith("/"):
            raise file.error(("box", "mounts", index, "target"), "must be an absolute path")
        mounts.append(replace(mount, source=source, target=mount.target or source))
    writable = [mount for mount in mounts if mount.writable]

    def refuse_changeable_links(path: Path, *where: str | int) -> None:
        for link in _links_on_the_way(path):
            if paths_in_box([link.parent], writable):
                cause = f"boxes could change the link {link}. Give the path that it leads to"
                raise file.error(("box", "mounts", *where), cause)

    for index, mount in enumerate(mounts):
        refuse_changeable_links(Path(mount.source), index, "source")
    for path in (hidden := [*_secret_paths(file), file.storage_directory]):
        refuse_changeable_links(path)
    if paths_in_box([file.storage_directory], writable):
        with suppress(OSError):  # the provider reports it, when it makes the folder itself
            file.storage_directory.parent.mkdir(parents=True, exist_ok=True)  # to be pinned
    folders = [folder for path in hidden for folder in path.resolve().parents if folder.exists()]
    return pinned(mounts, os.path.realpath, folders)


def pinned(
    mounts: Sequence[Mount], real_path: Callable[[str], str], others: Sequence[Path] = ()
) -> list[Mount]:
    """The mounts, outermost first, and more that keep their sources and some `others` in place.

    A box could replace what is inside a writable mount with a link to anywhere on the host, which
    the next box would then be given. Linux lets no mount point be renamed or deleted, so each step
    of such a path is mounted on itself.
    """
    sources = {mount: Path(real_path(mount.source)) for mount in mounts}
    steps = {step for path in (*sources.values(), *others) for step in (path, *path.parents)}
    ordered = []
    for mount in sorted(mounts, key=lambda mount: len(Path(mount.target or mount.source).parts)):
        ordered.append(mount)
        for step in sorted(steps) if mount.writable else ():
            if sources[mount] in step.parents:
                target = Path(mount.target or mount.source, step.relative_to(sources[mount]))
                ordered.append(replace(mount, source=str(step), target=str(target)))
    return ordered


def _links_on_the_way(path: Path) -> Iterator[Path]:
    """The symbolic links that are followed to reach a file."""
    for step in (path, *path.parents):
        if step.is_symlink():
            yield step
            yield from _links_on_the_way(step.parent / step.readlink())


def secret_files(file: ConfigFile, mounts: Sequence[Mount]) -> dict[str, str]:
    """Where the configuration and the TLS key would show in a box, and their paths on the host."""
    return paths_in_box(_secret_paths(file), mounts)


def _secret_paths(file: ConfigFile) -> list[Path]:
    tls = file.config.server.tls
    return [file.path, *([file.resolve(tls.key)] if tls else [])]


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
