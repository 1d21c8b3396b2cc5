"""`--project DIR`: putting every session to work on a folder of the host."""

import os
from argparse import ArgumentParser
from pathlib import Path

from msgspec.structs import replace

from sandbox.config import ConfigFile
from schemas.config import Mount
from schemas.errors import ConfigError


def add_project_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--project",
        type=Path,
        metavar="DIR",
        help="a folder that boxes start in, and may change. It keeps its path",
    )


def use_project(file: ConfigFile, project: Path | None) -> None:
    """Change the configuration so that boxes start in the folder, and write there as its owner."""
    if project is None:
        return
    box, folder = file.config.box, project.expanduser().resolve()
    if box.provider not in ("auto", "bubblewrap", "docker", "none"):
        raise ConfigError(f"--project needs boxes on this host, and {box.provider}'s are not.")
    if not folder.is_dir() or folder == folder.parent:
        raise ConfigError(f"--project must be a folder other than /, and {folder} is not.")
    owner, providers = folder.stat(), dict(box.providers)
    is_root = os.geteuid() == 0
    if is_root:  # whose boxes would otherwise run as nobody
        for name in ("bubblewrap", "docker") if owner.st_uid else ("docker",):
            user = f"{owner.st_uid}:{owner.st_gid}"
            providers[name] = {"user": user, **providers.get(name, {})}
    mount = Mount(source=str(folder), writable=True, map_root=is_root and not owner.st_uid)
    box = replace(box, mounts=(*box.mounts, mount), cwd=str(folder), providers=providers)
    file.config = replace(file.config, box=box)
