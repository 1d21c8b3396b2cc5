"""A bubblewrap box for Chromium: no network, no privilege, and of the host only its programs."""

import os
import socket
from pathlib import Path

from sandbox.boxes.linux.jail import SYSTEM_DIRECTORIES
from sandbox.boxes.linux.launcher import unprivileged_ids
from sandbox.boxes.linux.local_process import find_program
from sandbox.in_box import SYSTEM_PATH
from sandbox.server.backends.resources.browser.settings import BrowserSettings

_LAUNCHER = Path(__file__).parent / "in_box" / "launch.py"
_MEETING_POINT = "/run/gateway"
_ETC = ("alternatives", "chromium", "chromium.d", "fonts", "ld.so.cache", "ssl/certs")
#: How many downloads of the largest size may be under way at once.
_LARGEST_DOWNLOADS = 4


class ChromiumJail:
    """The `command` that starts Chromium in a box. It needs a private directory until then.

    The directory's own path is where downloads go inside the box.
    """

    def __init__(self, directory: Path, chromium: Path, settings: BrowserSettings) -> None:
        self._socket_path = directory / "socket"
        self._meeting_point = socket.socket(socket.AF_UNIX)
        try:
            _bind(self._meeting_point, self._socket_path)
            self._meeting_point.listen()
            self._meeting_point.setblocking(False)
            self.command = self._command(directory, chromium, settings)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._meeting_point.close()

    def receive_descriptors(self) -> tuple[socket.socket, int]:
        """Once Chromium runs: a listener in its network, and its directory of downloads."""
        launcher, _ = self._meeting_point.accept()
        with launcher:
            _, (listener, downloads), _, _ = socket.recv_fds(
                launcher, 1, 2, socket.MSG_CMSG_CLOEXEC
            )
        os.set_inheritable(listener, False)
        os.set_inheritable(downloads, False)
        return socket.socket(fileno=listener), downloads

    def _command(self, downloads: Path, chromium: Path, settings: BrowserSettings) -> list[str]:
        bwrap = find_program("bwrap", "bubblewrap")
        python = find_program("python3", "python3", SYSTEM_PATH)
        mounts = {_MEETING_POINT: str(self._socket_path)}
        if not chromium.is_relative_to("/usr"):
            mounts[str(chromium.parent)] = str(chromium.parent)
        ids = unprivileged_ids(settings.user, "resources.browser.config.user")
        command = self._leave_root(bwrap, *ids, mounts) if ids else []

        max_file_bytes = settings.max_download_mb * 2**20
        command += [bwrap, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
        command += ["--hostname", "browser", "--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
        command += ["--size", str(max_file_bytes * _LARGEST_DOWNLOADS), "--tmpfs", str(downloads)]
        for path in ("/usr", *SYSTEM_DIRECTORIES, "/var/cache/fontconfig"):
            command += ["--ro-bind-try", path, path]
        for name in _ETC:
            command += ["--ro-bind-try", f"/etc/{name}", f"/etc/{name}"]
        for target, source in mounts.items():
            command += ["--ro-bind", source, target]
        command += ["--chdir", "/", "--setenv", "HOME", "/tmp"]
        command += ["--", python, "-ISc", _LAUNCHER.read_text()]
        return [*command, _MEETING_POINT, str(downloads), str(chromium)]

    def _leave_root(self, bwrap: str, uid: int, gid: int, mounts: dict[str, str]) -> list[str]:
        """Return a prefix that drops to a user, and move what is `shown` into that user's reach."""
        os.chown(self._socket_path, uid, gid)
        command = [bwrap, "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "/mnt"]
        for index, (target, source) in enumerate(mounts.items()):
            mounts[target] = f"/mnt/{index}"
            command += ["--ro-bind", source, mounts[target]]
        command += [
            "--",
            find_program("setpriv", "util-linux"),
            "--clear-groups",
            "--pdeathsig=keep",
        ]
        return [*command, f"--reuid={uid}", f"--regid={gid}"]


def _bind(listener: socket.socket, path: Path) -> None:
    """Go by way of the directory's descriptor, as a socket's address holds only 107 bytes."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        listener.bind(f"/proc/self/fd/{directory}/{path.name}")
    finally:
        os.close(directory)
