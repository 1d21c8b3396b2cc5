"""Frames on the stream between gateway and supervisor. Both sides use this module.

A frame is a channel (4 bytes), a kind (1), a length (4) and that many bytes. Structured payloads
are `marshal` towards the box, which needs no import, and MessagePack from it, which is safe to
decode from a stranger.
"""

from __future__ import annotations

OPEN = 0  # gateway: start a service, with (name, arguments)
DATA = 1  # bytes; a process's stdin or stdout
STDERR = 2  # box: bytes
MESSAGE = 3  # a structured value
END = 4  # no more DATA from this side
CREDIT = 5  # the receiver has consumed this much, so the sender may send as much again
CLOSE = 6  # gateway: stop the service
RESULT = 7  # box: the service returned this value
FAILURE = 8  # box: the service raised; {errno, message}

HEADER_BYTES = 9
CHUNK_BYTES = 128 * 1024
#: The largest payload that the gateway accepts. It is also the most that a pipe can hold.
MAX_PAYLOAD = 1024 * 1024
#: A sender may begin a frame while it has less than this much unconsumed on the channel.
WINDOW = 256 * 1024
#: Charged to the window beside the payload, so that tiny frames are bounded in number too.
FRAME_COST = 64


def header(channel: int, kind: int, length: int) -> bytes:
    return (channel << 40 | kind << 32 | length).to_bytes(HEADER_BYTES, "big")


class Parser:
    """Finds frames in a stream, however it is cut."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._pieces: list[bytes] = []
        self._missing = HEADER_BYTES

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        """Return each (channel, kind, payload) now complete. Raises ValueError at one too long."""
        self._pieces.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            return []
        data = b"".join(self._pieces)
        frames = []
        start = 0
        while True:
            end = body = start + HEADER_BYTES
            if body > len(data):
                break
            fields = int.from_bytes(data[start:body], "big")
            length = fields & 0xFFFFFFFF
            if length > self._max_payload:
                raise ValueError(f"a frame of {length} bytes")
            end += length
            if end > len(data):
                break
            frames.append((fields >> 40, fields >> 32 & 0xFF, data[body:end]))
            start = end
        self._pieces = [data[start:]] if start < len(data) else []
        self._missing = end - len(data)
        return frames


def pack(value: object) -> bytes:
    """Encode as MessagePack, in its widest forms only. A float goes as a decimal string."""
    if isinstance(value, str):
        # Bytes of a file name that aren't UTF-8 become U+FFFD.
        text = value.encode(errors="surrogateescape").decode(errors="replace").encode()
        return b"\xdb" + len(text).to_bytes(4, "big") + text
    if value is None:
        return b"\xc0"
    if isinstance(value, bool):
        return b"\xc3" if value else b"\xc2"
    if isinstance(value, int):
        return b"\xd3" + value.to_bytes(8, "big", signed=True)
    if isinstance(value, float):
        return pack(repr(value))
    if isinstance(value, bytes):
        return b"\xc6" + len(value).to_bytes(4, "big") + value
    if isinstance(value, dict):
        members = [pack(key) + pack(member) for key, member in value.items()]
        return b"\xdf" + len(value).to_bytes(4, "big") + b"".join(members)
    if isinstance(value, (list, tuple)):
        return b"\xdd" + len(value).to_bytes(4, "big") + b"".join(map(pack, value))
    raise TypeError(f"can't send a {type(value).__name__}")
