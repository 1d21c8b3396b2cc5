"""Scratch folders, which hold a box's files on a machine that outlives it.

The gateway uses this module too, on its own host.
"""

from __future__ import annotations

import os

from sandbox.in_box import SYSTEM_PATH

_SCRATCH_PREFIX = "towline-box-"

_scratch: list[str] = []


def new_scratch_path(parent: str) -> str:
    return os.path.join(parent, _SCRATCH_PREFIX + os.urandom(8).hex())


def make_scratch(path: str) -> int:
    """Make a directory that no sweep touches while the returned descriptor is open."""
    import fcntl

    unswept = os.path.join(os.path.dirname(path), "." + os.path.basename(path))
    os.mkdir(unswept, 0o700)
    lock = os.open(unswept, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.rename(unswept, path)
    return lock


def use_scratch(path: str) -> None:
    """Make this supervisor's own scratch directory, which `remove_scratch` deletes."""
    make_scratch(path)
    _scratch.append(path)


def remove_scratch() -> None:
    for path in _scratch:
        remove_tree(path)


def sweep_scratch(parent: str, prefix: list[str] | None = None) -> None:
    """Delete this user's scratch directories whose supervisors were killed before they could."""
    import fcntl

    for name in os.listdir(parent):
        if not name.startswith(_SCRATCH_PREFIX):
            continue
        path = os.path.join(parent, name)
        try:
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            continue
        try:
            if os.fstat(lock).st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(path, prefix)
        except BlockingIOError:
            pass  # in use
        finally:
            os.close(lock)


def remove_tree(root: str, prefix: list[str] | None = None) -> None:
    """Delete a directory, read-only parts included. Symbolic links are never followed.

    Args:
        prefix: What gives a command the right to, if the files have other owners.
    """
    script = 'exec 2>/dev/null; rm -rf -- "$0" || { chmod -R u+rwx -- "$0"; rm -rf -- "$0"; }'
    argv = [*(prefix or []), "/bin/sh", "-c", script, root]
    os.waitpid(os.posix_spawn(argv[0], argv, {"PATH": SYSTEM_PATH}), 0)
