"""Answering the gateway: each request is its length in nine digits, then JSON; each reply, a line.

When the input ends, so does everything that was started here.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress

from sandbox.in_box import children

from . import programs
from .input_sync import wait_for_window_manager
from .keymap import Keymap
from .server import Daemon, start_desktop
from .setgroups_shim import ignore_setgroups_for_root
from .waiting import Failure
from .x11 import Display


class Helper:
    """Each public method is a request. The first is `start` or `attach`."""

    def __init__(self, teardown: ExitStack) -> None:
        self._teardown = teardown
        self._directory = tempfile.mkdtemp(prefix="desktop-")
        self._launched = 0
        self._window_manager: Daemon | None = None
        teardown.callback(shutil.rmtree, self._directory, ignore_errors=True)
        teardown.callback(children.kill_all)

    def start(self, width: int, height: int, clipboard_bytes: int) -> str:
        """Make a desktop, and return the path of its VNC socket."""
        ignore_setgroups_for_root()
        server, self._window_manager = start_desktop(
            self._directory, width, height, clipboard_bytes
        )
        self._teardown.callback(server.stop, 0.5)  # it removes its socket
        self._connect()
        return f"{self._directory}/vnc"

    def attach(self, display: str, xauthority: str | None) -> None:
        """Serve a desktop that already runs."""
        with suppress(OSError):
            os.chdir(os.path.expanduser("~"))
        os.environ["DISPLAY"] = display
        if xauthority:
            os.environ["XAUTHORITY"] = os.path.expanduser(xauthority)
        self._connect()
        # An abstract socket's name has one owner at a time, and is free again when that one dies.
        claim = self._teardown.enter_context(socket.socket(socket.AF_UNIX))
        try:
            claim.bind(f"\0towline-desktop{display.partition('.')[0]}")
        except OSError:
            raise Failure("a session of another gateway is using it.") from None
        self._teardown.callback(self._keymap.restore)

    def wait_for_window_manager(self) -> None:
        wait_for_window_manager(self._display)

    def provide(self, keysyms: list[int], held: list[int]) -> object:
        self.wait_for_window_manager()
        return self._keymap.provide(keysyms, held)

    def launch(self, command: str, timeout: float) -> object:
        if self._window_manager:
            self._window_manager.wait_until_ready()
        self._launched += 1
        os.makedirs(self._directory, 0o700, exist_ok=True)  # an agent may have emptied /tmp
        log = f"{self._directory}/launch-{self._launched}.log"
        return programs.launch(self._display, command, log, timeout)

    def _connect(self) -> None:
        self._display = Display()
        self._keymap = Keymap(self._display)


def _read_request() -> bytes:
    """Read no further than its end, so that `pause` can tell when another waits."""
    size = _read(9)
    return size and _read(int(size))


def _read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = os.read(0, size - len(data))
        if not more:
            return b""
        data += more
    return data


def main() -> None:
    programs.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # an agent's `pkill python` is not meant for us
    with ExitStack() as teardown:
        helper = Helper(teardown)
        while request := _read_request():
            number, name, arguments = json.loads(request)
            try:
                reply = {"result": getattr(helper, name)(**arguments)}
            except (Failure, OSError) as error:
                reply = {"error": str(error)}
            sys.stdout.write(json.dumps({"id": number, **reply}) + "\n")
            sys.stdout.flush()
        os.dup2(os.pipe()[0], 0)  # so that `pause` lets the teardown wait
