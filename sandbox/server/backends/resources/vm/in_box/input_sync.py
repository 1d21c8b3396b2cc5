"""Waiting until an application, or the window manager, has handled the input that it was sent.

Events are handled in order, so we send one more that calls for an answer, and watch for that
answer through the RECORD extension. Modern toolkits answer a window manager's ping. Programs built
on Xlib alone, such as xterm, answer news of changed keys by asking for those keys.
"""

from __future__ import annotations

import itertools
import struct
import time

from sandbox.in_box import ToolError

from .x11 import SEND_EVENT, Display

# We ask again when the application has gone quiet without the right answer.
_FIRST_ANSWER_TIMEOUT = 0.25
_FIRST_IDLE_TIMEOUT, _LONGEST_IDLE_TIMEOUT = 0.005, 1.0
_WINDOW_MANAGER_TIMEOUT = 2

_CLIENT_MESSAGE, _MAPPING_NOTIFY, _MAPPING_KEYBOARD = 33, 34, 1
_RECORD_CREATE_CONTEXT, _RECORD_ENABLE_CONTEXT, _RECORDED_FROM_CLIENT = 1, 5, 1
_XKB_GET_MAP = 8
_SUBSTRUCTURE_REDIRECT = 1 << 20

#: Keycodes from here up may be lent. Those below serve to number our questions.
FIRST_LENDABLE = 90

# Questions are numbered, so that a late answer to an earlier one is not mistaken for this one's.
_serials = itertools.cycle(range(2, 80))


async def wait_until_read(display: Display, window: int, timeout: float) -> None:
    """Return once the application that owns `window` has caught up, or has gone."""
    serial, deadline = next(_serials), time.monotonic() + timeout
    pings = display.atom("_NET_WM_PING") in display.numbers(window, "WM_PROTOCOLS")
    ask = _ping if pings else _announce_keys
    recorder = Display()
    with recorder.socket:
        _start_recording(recorder, window)
        idle_timeout = _FIRST_IDLE_TIMEOUT
        while time.monotonic() < deadline:
            opcode, offset, answer = ask(display, window, serial)
            if not display.exists(window):
                return
            silence = max(idle_timeout, _FIRST_ANSWER_TIMEOUT)
            while time.monotonic() < deadline and await recorder.has_packet(silence):
                silence = idle_timeout
                for request in _recorded_requests(recorder.next_packet()):
                    if request[0] == opcode and request.startswith(answer, offset):
                        return
            # Back off, as each question is more work for a slow application.
            idle_timeout = min(4 * idle_timeout, _LONGEST_IDLE_TIMEOUT)
    raise ToolError(
        f"The application has not read its keys for {timeout:g} s. Wait until it responds, or "
        "paste the text with vm:clipboard."
    )


def _ping(display: Display, window: int, serial: int) -> tuple[int, int, bytes]:
    """Send a ping. Return how to know its answer: an opcode, an offset and the bytes there."""
    protocols, ping = display.atom("WM_PROTOCOLS"), display.atom("_NET_WM_PING")
    event = struct.pack("<BBxx5I", _CLIENT_MESSAGE, 32, window, protocols, ping, serial, window)
    display.send_event(window, event)
    return SEND_EVENT, 24, struct.pack("<II", ping, serial)


def _announce_keys(display: Display, window: int, serial: int) -> tuple[int, int, bytes]:
    """Like `_ping`, by saying that `serial` keys have changed.

    Xlib asks for just those keys only if it knows of a real change too, so an unused key is mapped
    to nothing once more. An application that is behind spends that change too early.
    """
    xkb, first = display.extension("XKEYBOARD"), display.keycodes[0]
    event = struct.pack("<B3xBBB", _MAPPING_NOTIFY, _MAPPING_KEYBOARD, first, serial)
    display.send_event(window, event)
    display.map_key(first, 0)
    return xkb, 12, bytes([first, serial])


async def wait_for_window_manager(display: Display) -> None:
    """Wait until it has handled earlier clicks, or keys could reach the window focused before.

    The question for it is how wide a frame it would give to a window that is never shown.
    """
    request = display.atom("_NET_REQUEST_FRAME_EXTENTS")
    if request not in display.numbers(display.root, "_NET_SUPPORTED"):
        return
    with display.hidden_window() as window:
        question = struct.pack("<BBxxII", _CLIENT_MESSAGE, 32, window, request)
        display.send_event(display.root, question, _SUBSTRUCTURE_REDIRECT)
        deadline = time.monotonic() + _WINDOW_MANAGER_TIMEOUT
        while not display.property(window, "_NET_FRAME_EXTENTS") and time.monotonic() < deadline:
            await display.has_packet(0.01)


def _start_recording(recorder: Display, window: int) -> None:
    """Have the server copy to us the two requests of `window`'s owner that may be answers."""
    record, context = recorder.extension("RECORD"), recorder.first_id
    xkb = recorder.extension("XKEYBOARD")
    if not record:
        raise ToolError(
            "The X server lacks the RECORD extension. Paste the text with vm:clipboard."
        )
    wanted = struct.pack("<BBxxBBHH14x", SEND_EVENT, SEND_EVENT, xkb, xkb, *[_XKB_GET_MAP] * 2)
    recorder.send(
        record, _RECORD_CREATE_CONTEXT, struct.pack("<I4x3I", context, 1, 1, window) + wanted
    )
    recorder.send(record, _RECORD_ENABLE_CONTEXT, struct.pack("<I", context))
    recorder.next_packet()  # recording has begun, or the window has gone


def _recorded_requests(packet: bytes) -> list[bytes]:
    requests = []
    rest = packet[32:] if packet[1] == _RECORDED_FROM_CLIENT else b""
    while rest:
        size = 4 * struct.unpack_from("<H", rest, 2)[0] or len(rest)
        requests.append(rest[:size])
        rest = rest[size:]
    return requests
