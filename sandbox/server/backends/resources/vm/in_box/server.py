"""A new desktop: TigerVNC's X server, and Openbox."""

from __future__ import annotations

import os
import shutil

from .look import OPENBOX_SETTINGS, X_RESOURCES
from .programs import Program
from .waiting import Failure, pause
from .x11 import authority_entry, authority_path

_PACKAGES = "tigervnc-standalone-server openbox xterm fonts-dejavu-core"
_PATIENCE = 60


def start_desktop(directory: str, width: int, height: int, clipboard_bytes: int) -> Program:
    """Start both, with VNC on the socket `vnc` in `directory`. Sets $DISPLAY."""
    server = shutil.which("Xtigervnc") or shutil.which("Xvnc")
    if not server or not shutil.which("openbox"):
        raise Failure(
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

    x_server, number = _start_and_hear(
        [
            *(server, "-displayfd", "{fd}", "-auth", authority_path(), "-nolisten", "tcp"),
            *("-geometry", f"{width}x{height}", "-depth", "24", "-dpi", "96", "-s", "0"),
            *("-rfbport", "-1", "-rfbunixpath", f"{directory}/vnc", "-SecurityTypes", "None"),
            *("-MaxCutText", str(clipboard_bytes), "-SendPrimary=0", "-noreset"),
        ],
        f"{directory}/server.log",
    )
    os.environ.update(DISPLAY=f":{number}", XENVIRONMENT=f"{directory}/resources")
    _start_and_hear(
        [
            *("openbox", "--sm-disable", "--config-file", f"{directory}/openbox.xml"),
            *("--startup", f"sh -c 'echo ready >/proc/{os.getpid()}/fd/{{fd}}'"),
        ],
        f"{directory}/openbox.log",
    )
    return x_server


def _start_and_hear(argv: list[str], log: str) -> tuple[Program, str]:
    """Start a program, and wait for the line that it writes to descriptor `{fd}` once ready."""
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb"):
        os.set_inheritable(writing, True)
        program = Program([part.replace("{fd}", str(writing)) for part in argv], log)
        for _ in range(10 * _PATIENCE):
            if pause(0.1, reading):
                return program, pipe.readline().decode().strip()
            if program.exit_code is not None:
                break
    raise Failure(f"{argv[0]} did not start. {program.last_words()}")


def _write(path: str, content: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
