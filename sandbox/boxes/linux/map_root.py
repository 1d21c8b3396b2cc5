"""A step in staging a jail: showing root's files in some mounts as those of the jail's user."""

import os
import sys
from collections.abc import Sequence

from sandbox.boxes.layers.in_box import syscalls
from sandbox.boxes.linux.own_program import own_program


def mapping_root(paths: Sequence[str], ids: tuple[int, int]) -> list[str]:
    """A prefix for a command that root runs in a mount namespace of its own."""
    if not paths:
        return []
    return [*own_program(__name__), *map(str, ids), *paths, "--"]


def main() -> None:
    uid, gid, *rest = sys.argv[1:]
    end = rest.index("--")
    try:
        id_map = syscalls.new_id_map((0, 0), (int(uid), int(gid)))
        for path in rest[:end]:
            syscalls.attach(syscalls.clone_mounts(path, id_map=id_map), path)
    except OSError as error:
        sys.exit(
            f"A folder of root's can't be given to the box (map_root): {error.strerror}. Its "
            "filesystem must support id-mapped mounts. Or give the folder to another user."
        )
    os.execv(rest[end + 1], rest[end + 1 :])
