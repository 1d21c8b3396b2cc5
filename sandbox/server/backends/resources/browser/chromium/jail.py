"""Chromium's bubblewrap jail: no network, no privilege, and of the host only its programs."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandbox.in_box import SYSTEM_PATH
from sandbox.server.backends import HostFacts, Jail, Launcher, Mount, find_program, python_command
from sandbox.server.backends.resources.browser.chromium.in_box import launch
from sandbox.server.backends.resources.browser.settings import BrowserSettings

_SOCKET_IN_JAIL = "/run/gateway"
#: How many downloads of the largest size may be under way at once.
_LARGEST_DOWNLOADS = 4


class ChromiumJail:
    """Makes the commands that start Chromium in a jail. Making one blocks."""

    def __init__(self, chromium: Path, settings: BrowserSettings, memory_mb: int) -> None:
        self._chromium = chromium
        self._memory_mb = memory_mb
        self._downloads_mb = min(settings.max_download_mb * _LARGEST_DOWNLOADS, memory_mb)
        self._host = HostFacts.local(settings.user)
        self._ids = self._host.unprivileged_ids("resources.browser.config.user")
        self._launcher = Launcher(self._host, self._ids)
        self._python = find_program("python3", "python3", SYSTEM_PATH)
        # Boxes don't see these two, as Chromium's policies can hold tokens.
        paths = [path for path in ("/etc/chromium", "/etc/chromium.d") if os.path.exists(path)]
        if not chromium.is_relative_to("/usr"):
            paths.append(str(chromium.parent))
        self._mounts = [Mount(source=path) for path in paths]

    @contextmanager
    def prepare(self, directory: Path) -> Iterator[tuple[list[str], socket.socket]]:
        """Yield the command for one Chromium, and the socket for `receive_descriptors`.

        Args:
            directory: A private one, to hold that socket. In the jail, downloads go to this path.
        """
        socket_path = directory / "socket"
        arguments = _SOCKET_IN_JAIL, str(directory), str(self._chromium)
        jail = Jail(
            host=self._host,
            command=python_command(launch, *arguments, python=self._python),
            is_init=False,
            hostname="browser",
            env={"HOME": "/tmp"},
            # The profile and downloads are in memory, which only a cgroup would otherwise limit.
            tmpfs_mb=self._memory_mb,
            tmpfs_mounts={str(directory): self._downloads_mb},
            mounts=[Mount(source=str(socket_path), target=_SOCKET_IN_JAIL), *self._mounts],
        )
        with socket.socket(socket.AF_UNIX) as server:
            _bind(server, socket_path)
            if self._ids:
                os.chown(socket_path, *self._ids)
            server.listen()
            server.setblocking(False)
            yield self._launcher.argv(jail), server


def receive_descriptors(server: socket.socket) -> tuple[socket.socket, int]:
    """Once Chromium runs, return a listener in its network and its directory of downloads."""
    sender, _ = server.accept()
    with sender:
        _, (listener, downloads), _, _ = socket.recv_fds(sender, 1, 2)
    os.set_inheritable(listener, False)
    os.set_inheritable(downloads, False)
    return socket.socket(fileno=listener), downloads


def _bind(listener: socket.socket, path: Path) -> None:
    """Bind through the directory's descriptor, as a socket's address holds only 107 bytes."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        listener.bind(f"/proc/self/fd/{directory}/{path.name}")
    finally:
        os.close(directory)
