"""The clipboard's messages. Does no I/O.

The protocol's own message carries Latin-1. Its Extended Clipboard carries UTF-8, and only on
request: each side announces that it has text, and provides it when the other asks.
"""

import struct
import zlib
from collections.abc import Callable

from sandbox.server.backends import OverLimit, Unavailable
from sandbox.server.backends.resources.vm.errors import ProtocolError

MAX_TEXT_BYTES = 1024 * 1024
#: Room for the longest text if all of it is line ends, which travel as two bytes.
MAX_MESSAGE_BYTES = 2 * MAX_TEXT_BYTES + 1024

_CLIENT_CUT_TEXT = 6
_TEXT = 1
_CAPABILITIES, _REQUEST, _PEEK, _NOTIFY, _PROVIDE = (1 << bit for bit in range(24, 29))


class Clipboard:
    """The client's side of the shared clipboard: its text, and the replies to the server."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._extended = False
        self._ours = b""  # our text as it travels, for as long as the clipboard holds it
        self._text: str | None = ""  # None if it is too long
        #: Whether the server has text that it has yet to provide.
        self.stale = False

    @property
    def text(self) -> str:
        if self._text is None:
            raise OverLimit(f"The clipboard holds more than the limit of {MAX_TEXT_BYTES} bytes.")
        return self._text

    def offer(self, text: str) -> None:
        if len(text.encode()) > MAX_TEXT_BYTES:
            raise OverLimit(f"The text is longer than the clipboard's {MAX_TEXT_BYTES} bytes.")
        text = _unix_lines(text)
        if self._extended:
            self._send_extended(_NOTIFY | _TEXT)
        elif max(text, default="") > "\xff":
            raise Unavailable("This VNC server's clipboard takes Latin-1 only. Use vm:type.")
        else:
            self._send(struct.pack(">B3xi", _CLIENT_CUT_TEXT, len(text)) + text.encode("latin-1"))
        self._text, self._ours, self.stale = text, _deflate(text), False

    def request(self) -> None:
        self._send_extended(_REQUEST | _TEXT)

    def on_too_long(self) -> None:
        self._hold(None)

    def on_plain(self, message: bytearray) -> None:
        self._hold(message.decode("latin-1"))

    def on_extended(self, message: bytearray) -> None:
        flags = int.from_bytes(message[:4])
        if flags & _CAPABILITIES:
            self._extended = True
            actions = _CAPABILITIES | _REQUEST | _NOTIFY | _PROVIDE
            self._send_extended(actions | _TEXT, bytes(4))  # no text is to come unasked
        elif flags & _NOTIFY and (flags & _TEXT or not self._ours):
            self._hold("")
            self.stale = bool(flags & _TEXT)
        elif flags & _REQUEST and self._ours:
            self._send_extended(_PROVIDE | _TEXT, self._ours)
        elif flags & _PROVIDE and self.stale:
            self._hold(_inflate(message[4:]) if flags & _TEXT else "")

    def _hold(self, text: str | None) -> None:
        self._text, self._ours, self.stale = text and _unix_lines(text), b"", False

    def _send_extended(self, flags: int, body: bytes = b"") -> None:
        self._send(struct.pack(">B3xiI", _CLIENT_CUT_TEXT, -4 - len(body), flags) + body)


def _deflate(text: str) -> bytes:
    data = text.replace("\n", "\r\n").encode() + b"\0"
    return zlib.compress(len(data).to_bytes(4) + data, 0)  # stored only: this runs on the loop


def _inflate(stream: bytearray) -> str | None:
    try:
        data = zlib.decompressobj().decompress(stream, 4 + MAX_MESSAGE_BYTES)
    except zlib.error:
        raise ProtocolError("a damaged clipboard") from None
    size = int.from_bytes(data[:4])
    if size > MAX_MESSAGE_BYTES:
        return None
    return data[4 : 4 + size].removesuffix(b"\0").decode(errors="replace")


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n")
