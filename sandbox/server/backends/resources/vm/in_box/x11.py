"""A minimal X11 client, since a box has no library for the protocol."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from sandbox.in_box import Unavailable, loop

COOKIE_SCHEME = b"MIT-MAGIC-COOKIE-1"

_CREATE_WINDOW = 1
_DESTROY_WINDOW = 4
_QUERY_TREE = 15
_INTERN_ATOM = 16
_GET_PROPERTY = 20
SEND_EVENT = 25
_QUERY_POINTER = 38
_GET_INPUT_FOCUS = 43
_QUERY_EXTENSION = 98
_CHANGE_KEYBOARD_MAPPING = 100
_GET_KEYBOARD_MAPPING = 101

_ERROR, _REPLY = 0, 1
_POINTER_ROOT = 1
_HAS_EVENT_MASK, _PROPERTY_CHANGE = 1 << 11, 1 << 22
_WINDOW_IDS = 1 << 16
_LONGEST_PROPERTY = 4096  # in words


class XError(Exception):
    """The server refused a request, as a rule because its window has just gone."""


class Display:
    """A connection to the X server that $DISPLAY names."""

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self._queued = b""
        self._sent = 0
        self._windows_made = 0
        self._atoms: dict[str, int] = {}
        name = os.environ["DISPLAY"]
        number = name[1:].partition(".")[0]
        try:
            self.socket.connect(f"/tmp/.X11-unix/X{number}")
        except OSError as error:
            raise Unavailable(f"No X server answers at display {name}: {error.strerror}.") from None
        cookie = _cookie(number)
        greeting = struct.pack("<cxHHHHxx", b"l", 11, 0, len(COOKIE_SCHEME), len(cookie))
        self.socket.sendall(greeting + _padded(COOKIE_SCHEME) + _padded(cookie))
        accepted, words = struct.unpack("<B5xH", self._read(8))
        setup = self._read(4 * words)
        if accepted != 1:
            raise Unavailable(f"Display {name} refused this user. Check `user` and `xauthority`.")
        self.first_id, vendor_bytes, formats, lowest, highest = struct.unpack_from(
            "<4xI8xH3xB4xBB", setup
        )
        self.keycodes = range(lowest, highest + 1)
        first_screen = 32 + (vendor_bytes + 3) // 4 * 4 + 8 * formats
        self.root: int = struct.unpack_from("<I", setup, first_screen)[0]

    def send(self, opcode: int, detail: int = 0, body: bytes = b"") -> None:
        """Queue a request. It leaves, in one write with the others, when we next read."""
        body = _padded(body)
        self._queued += struct.pack("<BBH", opcode, detail, 1 + len(body) // 4) + body
        self._sent = (self._sent + 1) & 0xFFFF

    def ask(self, opcode: int, detail: int = 0, body: bytes = b"") -> bytes:
        """Send a request and return its reply. Every earlier request has then taken effect."""
        self.send(opcode, detail, body)
        while True:
            packet = self.next_packet()
            if packet[0] <= _REPLY and struct.unpack_from("<H", packet, 2)[0] == self._sent:
                if packet[0] == _ERROR:
                    raise XError(packet[1])
                return packet

    async def has_packet(self, timeout: float) -> bool:
        """Wait until the server sends something, and return False if it doesn't in time."""
        return bool(await loop.wait(read=[self.socket.fileno()], timeout=timeout))

    def next_packet(self) -> bytes:
        queued, self._queued = self._queued, b""
        self.socket.sendall(queued)
        packet = self._read(32)
        if packet[0] == _REPLY:
            packet += self._read(4 * struct.unpack_from("<I", packet, 4)[0])
        return packet

    def atom(self, name: str) -> int:
        if name not in self._atoms:
            reply = self.ask(_INTERN_ATOM, 0, _counted(name))
            self._atoms[name] = struct.unpack_from("<I", reply, 8)[0]
        return self._atoms[name]

    def extension(self, name: str) -> int:
        """An extension's opcode, or 0 if the server lacks it."""
        return self.ask(_QUERY_EXTENSION, 0, _counted(name))[9]

    def property(self, window: int, name: str) -> bytes:
        """A property's value, which is empty if it or its window doesn't exist."""
        body = struct.pack("<5I", window, self.atom(name), 0, 0, _LONGEST_PROPERTY)
        try:
            reply = self.ask(_GET_PROPERTY, 0, body)
        except XError:
            return b""
        return reply[32 : 32 + struct.unpack_from("<I", reply, 16)[0] * reply[1] // 8]

    def numbers(self, window: int, name: str) -> list[int]:
        return [number for (number,) in struct.iter_unpack("<I", self.property(window, name))]

    def focused_application(self) -> int | None:
        """The top-level window that keys go to, unless they go to no application."""
        window: int = struct.unpack_from("<I", self.ask(_GET_INPUT_FOCUS), 8)[0]
        if window == _POINTER_ROOT:  # there is no window manager, and keys follow the pointer
            return self._pointer()[0] or None
        while window and not self.property(window, "WM_STATE"):
            try:
                tree = self.ask(_QUERY_TREE, 0, struct.pack("<I", window))
            except XError:
                return None
            window = struct.unpack_from("<I", tree, 12)[0]
        return window or None

    def exists(self, window: int) -> bool:
        try:
            return bool(self.ask(_QUERY_TREE, 0, struct.pack("<I", window)))
        except XError:
            return False

    def modifiers(self) -> int:
        """The state mask that the next key event would carry."""
        return self._pointer()[1]

    def send_event(self, window: int, event: bytes, mask: int = 0) -> None:
        """Send an event to whoever listens to `window` with `mask`, or else to its owner."""
        self.send(SEND_EVENT, 0, struct.pack("<II32s", window, mask, event))

    @contextmanager
    def hidden_window(self) -> Iterator[int]:
        """A window of ours. The socket can be read when one of its properties has changed."""
        self._windows_made += 1
        window = self.first_id + self._windows_made % _WINDOW_IDS
        shape = struct.pack("<II4xHH8x", window, self.root, 1, 1)
        self.send(_CREATE_WINDOW, 0, shape + struct.pack("<II", _HAS_EVENT_MASK, _PROPERTY_CHANGE))
        try:
            yield window
        finally:
            self.send(_DESTROY_WINDOW, 0, struct.pack("<I", window))

    def keyboard_map(self) -> dict[int, tuple[int, ...]]:
        """Each keycode's keysyms: plain and shifted for the first layout, then for the second."""
        reply = self.ask(_GET_KEYBOARD_MAPPING, 0, bytes([self.keycodes[0], len(self.keycodes)]))
        return dict(zip(self.keycodes, struct.iter_unpack(f"<{reply[1]}I", reply[32:])))

    def map_key(self, keycode: int, keysym: int) -> None:
        """Make a key give one keysym, shifted or not."""
        self.send(_CHANGE_KEYBOARD_MAPPING, 1, struct.pack("<BBxxII", keycode, 2, keysym, keysym))

    def pointer_position(self) -> tuple[int, int]:
        reply = self.ask(_QUERY_POINTER, 0, struct.pack("<I", self.root))
        x, y = struct.unpack_from("<hh", reply, 16)
        return x, y

    def _pointer(self) -> tuple[int, int]:
        reply = self.ask(_QUERY_POINTER, 0, struct.pack("<I", self.root))
        window, mask = struct.unpack_from("<I8xH", reply, 12)
        return window, mask

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = self.socket.recv(size - len(data))
            if not more:
                raise ConnectionError("the X server has gone")
            data += more
        return data


def authority_path() -> str:
    return os.environ.get("XAUTHORITY") or os.path.expanduser("~/.Xauthority")


def authority_entry(cookie: bytes) -> bytes:
    """An entry of an authority file that holds for any host and display."""
    fields = (b"", b"", COOKIE_SCHEME, cookie)
    return b"\xff\xff" + b"".join(len(field).to_bytes(2, "big") + field for field in fields)


def _cookie(number: str) -> bytes:
    """The user's secret for a display of this host, or nothing."""
    try:
        with open(authority_path(), "rb") as file:
            while file.read(2):
                host, display, scheme, cookie = (
                    file.read(int.from_bytes(file.read(2), "big")) for _ in range(4)
                )
                here = host in (b"", socket.gethostname().encode())
                if here and display in (b"", number.encode()) and scheme == COOKIE_SCHEME:
                    return cookie
    except OSError:
        pass
    return b""


def _counted(name: str) -> bytes:
    return struct.pack("<Hxx", len(name)) + name.encode()


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
