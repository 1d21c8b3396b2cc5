"""A new desktop: TigerVNC's X server, and Openbox."""

from __future__ import annotations

import os
import signal

from sandbox.in_box import Unavailable, loop

from .programs import Program
from .wm_config import OPENBOX_SETTINGS, X_RESOURCES
from .x11 import authority_entry, authority_path

_PACKAGES = "tigervnc-standalone-server openbox xterm fonts-dejavu-core"
_TIMEOUT, _STOP_TIMEOUT = 60, 0.5


class Daemon(Program):
    """A program that, once ready, writes a line to its descriptor 3."""

    def __init__(self, argv: list[str], log: str) -> None:
        self._name = argv[0]
        self._line = ""
        self._pipe, write_end = os.pipe()  # both stay open, so that it never reads as ended
        super().__init__(argv, log, write_end)

    async def wait_until_ready(self) -> str:
        """Return the line that it wrote."""
        while not self._line.endswith("\n"):
            if not await loop.wait(self.has_ended, read=[self._pipe], timeout=_TIMEOUT):
                raise Unavailable(f"{self._name} did not start. {self.last_output()}")
            self._line += os.read(self._pipe, 64).decode()
        return self._line.strip()

    async def stop(self) -> None:
        """Ask it to exit, and give it a moment to remove its sockets."""
        if not self.has_ended():
            os.kill(self.pid, signal.SIGTERM)
            await loop.wait(self.has_ended, timeout=_STOP_TIMEOUT)


async def start_desktop(
    directory: str, width: int, height: int, clipboard_bytes: int
) -> tuple[Daemon, Daemon]:
    """Start the X server and the window manager, and set $DISPLAY. VNC is at `directory`/vnc.

    The window manager may not be ready yet: it loads its fonts while the screen is first seen.
    """
    server = "Xtigervnc" if _is_installed("Xtigervnc") else "Xvnc"
    if not (_is_installed(server) and _is_installed("openbox")):
        raise Unavailable(
            f"The desktop needs Xtigervnc and openbox. Install the Debian packages {_PACKAGES} "
            "on the host, or in the box's image if it has one."
        )
    # An unconfined box shares its host with other users, whom the cookie keeps out.
    _write(authority_path(), authority_entry(os.urandom(16)))
    _write(f"{directory}/openbox.xml", OPENBOX_SETTINGS.encode())
    _write(f"{directory}/resources", X_RESOURCES.encode())
    if not os.path.isdir("/tmp/.X11-unix"):  # the server makes it only if it runs as root
        os.makedirs("/tmp/.X11-unix", exist_ok=True)
        os.chmod("/tmp/.X11-unix", 0o1777)

    x_server = Daemon(
        [
            *(server, "-displayfd", "3", "-auth", authority_path(), "-nolisten", "tcp"),
            *("-geometry", f"{width}x{height}", "-depth", "24", "-dpi", "96", "-s", "0"),
            *("-rfbport", "-1", "-rfbunixpath", f"{directory}/vnc", "-SecurityTypes", "None"),
            *("-MaxCutText", str(clipboard_bytes), "-SendPrimary=0", "-noreset"),
        ],
        f"{directory}/server.log",
    )
    number = await x_server.wait_until_ready()
    os.environ.update(DISPLAY=f":{number}", XENVIRONMENT=f"{directory}/resources")
    window_manager = Daemon(
        [
            *("openbox", "--sm-disable", "--config-file", f"{directory}/openbox.xml"),
            *("--startup", "sh -c 'echo ready >/proc/$PPID/fd/3'"),
        ],
        f"{directory}/openbox.log",
    )
    return x_server, window_manager


def _is_installed(program: str) -> bool:
    return any(os.access(f"{path}/{program}", os.X_OK) for path in os.environ["PATH"].split(":"))


def _write(path: str, content: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
