"""The calls that the helper serves. The first is `start` or `attach`, and they come one at a time.

All are `async`, so that they run in the helper's own process and share its connection to X.
"""

from __future__ import annotations

import os
import signal
import socket
from contextlib import AsyncExitStack, suppress

from sandbox.in_box import Channel, Unavailable, children, loop, serve

from . import input_sync, programs
from .keymap import Keymap, Provided
from .programs import Started
from .server import Daemon, start_desktop
from .setgroups_shim import ignore_setgroups_for_root
from .x11 import Display


class _State:
    """What the helper knows of its desktop."""

    #: Unwinds when the gateway has left.
    teardown: AsyncExitStack
    directory: str
    display: Display
    keymap: Keymap
    #: Only a desktop that the helper started has one.
    window_manager: Daemon | None = None
    launches = 0


_state = _State()


def main() -> None:
    """Serve the gateway until its stream ends, then end all that was started here."""
    teardown = _state.teardown = AsyncExitStack()
    # Importing `tempfile` and `shutil` now would add 5 ms to the first screenshot.
    _state.directory = f"{os.environ.get('TMPDIR') or '/tmp'}/desktop-{os.urandom(6).hex()}"
    os.makedirs(_state.directory, 0o700)
    teardown.callback(children.kill_all)
    try:
        serve()
    finally:
        loop.run(teardown.aclose(), before_sleep=lambda: None)
        import shutil

        shutil.rmtree(_state.directory, ignore_errors=True)
    os._exit(0)


async def start(channel: Channel, width: int, height: int, clipboard_bytes: int) -> str:
    """Make a desktop, and return the path of its VNC socket."""
    _ignore_stray_signals()
    ignore_setgroups_for_root()
    server, _state.window_manager = await start_desktop(
        _state.directory, width, height, clipboard_bytes
    )
    _state.teardown.push_async_callback(server.stop)
    _connect()
    return f"{_state.directory}/vnc"


async def attach(channel: Channel, display: str, xauthority: str | None) -> None:
    """Serve a desktop that already runs."""
    _ignore_stray_signals()
    with suppress(OSError):
        os.chdir(os.path.expanduser("~"))
    os.environ["DISPLAY"] = display
    if xauthority:
        os.environ["XAUTHORITY"] = os.path.expanduser(xauthority)
    _connect()
    # An abstract socket's name has one owner at a time, and is free again when that one dies.
    claim = _state.teardown.enter_context(socket.socket(socket.AF_UNIX))
    try:
        claim.bind(f"\0towline-desktop{display.partition('.')[0]}")
    except OSError:
        raise Unavailable("a session of another gateway is using it.") from None
    _state.teardown.push_async_callback(_state.keymap.restore)


async def wait_for_window_manager(channel: Channel) -> None:
    await input_sync.wait_for_window_manager(_state.display)


async def pointer_position(channel: Channel) -> tuple[int, int]:
    return _state.display.pointer_position()


async def provide_keys(channel: Channel, keysyms: list[int], held: list[int]) -> Provided:
    await input_sync.wait_for_window_manager(_state.display)
    return await _state.keymap.provide(keysyms, held)


async def launch(channel: Channel, command: str, timeout: float) -> Started:
    if _state.window_manager:
        await _state.window_manager.wait_until_ready()
    _state.launches += 1
    os.makedirs(_state.directory, 0o700, exist_ok=True)  # an agent may have emptied /tmp
    log = f"{_state.directory}/launch-{_state.launches}.log"
    return await programs.launch(_state.display, command, log, timeout)


def _ignore_stray_signals() -> None:
    """Survive an agent's `pkill python`. `serve` has set these signals to end the process."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)


def _connect() -> None:
    _state.display = Display()
    _state.keymap = Keymap(_state.display)
