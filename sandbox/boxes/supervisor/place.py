"""Setting up the box: its directories, environment and way out."""

from __future__ import annotations

import os

from . import children, relay
from .channel import Channel

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OWN_ADDRESSES = "localhost,127.0.0.1,::1,0.0.0.0"
_SCRATCH_PREFIX = "towline-box-"

_scratch: list[str] = []


async def setup(
    channel: Channel,
    *,
    workspace: str,
    home: str,
    scratch: str | None,
    files: dict[str, str],
    default_env: dict[str, str],
    env: dict[str, str],
) -> None:
    """The first service that the gateway calls."""
    if scratch:
        make_scratch(scratch)
        _scratch.append(scratch)
    for path, content in files.items():
        if not os.path.exists(path):  # the operator may have mounted the host's own there
            with open(path, "wb", buffering=0) as file:
                file.write(content.encode())
    os.makedirs(home, exist_ok=True)

    for name, value in {"NPM_CONFIG_PREFIX": f"{home}/.local", **default_env}.items():
        os.environ.setdefault(name, value)
    proxy = f"http://127.0.0.1:{relay.listen_for_proxy_clients()}"
    for name, value in ("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", _OWN_ADDRESSES):
        os.environ[name] = os.environ[name.upper()] = value
    path = f"{home}/.local/bin:{os.environ.get('PATH', SYSTEM_PATH)}"
    os.environ.update({"HOME": home, "PATH": path, **env, "WORKSPACE": workspace})
    children.enter_workspace()
    os.makedirs(os.environ.get("TMPDIR", "."), exist_ok=True)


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


def remove_scratch() -> None:
    for path in _scratch:
        remove_tree(path)


def sweep_scratch(parent: str) -> None:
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
                remove_tree(path)
        except BlockingIOError:
            pass  # in use
        finally:
            os.close(lock)


def remove_tree(root: str) -> None:
    """Delete a directory, read-only parts included. Symbolic links are never followed."""
    script = 'exec 2>/dev/null; rm -rf -- "$0" || { chmod -R u+rwx -- "$0"; rm -rf -- "$0"; }'
    shell = os.posix_spawn("/bin/sh", ["sh", "-c", script, root], {"PATH": SYSTEM_PATH})
    os.waitpid(shell, 0)
