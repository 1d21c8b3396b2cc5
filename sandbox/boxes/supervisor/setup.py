"""Setting up a new box: its directories, its user, its environment and the port of its proxy."""

from __future__ import annotations

import os

from sandbox.in_box import SYSTEM_PATH, Channel, children, users
from sandbox.in_box.server import LOADER

from . import relay
from .scratch import use_scratch

_OWN_ADDRESSES = "localhost,127.0.0.1,::1,0.0.0.0"


async def setup(
    channel: Channel,
    *,
    workspace: str,
    home: str,
    user: str | None,
    scratch: str | None,
    files: dict[str, str],
    fallbacks: dict[str, list[str]],
    default_env: dict[str, str],
    env: dict[str, str],
) -> bytes:
    """The gateway's first call. Returns the magic number of the bytecode that can be run here."""
    children.fallbacks.update(fallbacks)
    if scratch:
        use_scratch(scratch)
    for path, content in files.items():
        if not os.path.exists(path):  # the operator may have mounted the host's own there
            with open(path, "wb", buffering=0) as file:
                file.write(content.encode())
    if user:
        account = users.User(user)
        home = default_env.get("HOME") or account.home or home
        os.environ["USER"] = os.environ["LOGNAME"] = account.name
        if not account.is_current:
            _become(account, owning=[home, workspace])
    os.makedirs(home, exist_ok=True)

    if "PATH" in default_env:  # an image's, whose programs are to be found as its author meant
        path = f"{default_env['PATH']}:{home}/.local/bin"
    else:
        path = f"{home}/.local/bin:{os.environ.get('PATH', SYSTEM_PATH)}"
        default_env.setdefault("NPM_CONFIG_PREFIX", f"{home}/.local")
    for name, value in default_env.items():
        os.environ.setdefault(name, value)
    proxy = f"http://127.0.0.1:{relay.listen_for_proxy_clients()}"
    for name, value in ("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", _OWN_ADDRESSES):
        os.environ[name] = os.environ[name.upper()] = value
    await enter(channel, workspace, {"HOME": home, "PATH": path, **env})
    os.makedirs(os.environ.get("TMPDIR", "."), exist_ok=True)
    return bytes(LOADER.magic)


async def enter(channel: Channel, workspace: str, env: dict[str, str]) -> None:
    """Set where programs start, and add to their variables. A session does this to a spare box."""
    os.environ.update(env, WORKSPACE=workspace)
    children.enter_workspace()


def _become(user: users.User, owning: list[str]) -> None:
    """Act as a user, who is given those of some directories that are missing."""
    users.act_as(user)
    with users.AsRoot():
        for directory in owning:
            if not os.path.exists(directory):
                os.makedirs(directory)
                os.chown(directory, user.uid, user.gid)
