"""Frames on the stream between gateway and supervisor. Both sides use this module.

A frame is a channel (4 bytes), a kind (1), a length (4) and that many bytes. Structured payloads
are `marshal` towards the box, which needs no import, and MessagePack from it, which is safe to
decode from an untrusted source.
"""

from __future__ import annotations

from schemas.errors import OverLimit

OPEN = 0  # gateway: call a function; (new modules, module, name, args, kwargs)
DATA = 1  # bytes; a process's stdin or stdout
STDERR = 2  # box: bytes
SIDE = 3  # box: bytes of a third stream, whose meaning is the function's own
MESSAGE = 4  # a structured value
END = 5  # no more DATA from this side
CREDIT = 6  # the receiver has consumed this much, so the sender may send as much again
CLOSE = 7  # gateway: cancel the call
RESULT = 8  # box: the function returned this value
FAILURE = 9  # box: the function raised; what `failures.describe` returns

HEADER_BYTES = 9
CHUNK_BYTES = 128 * 1024
#: The largest payload that the gateway accepts. It is also the most that a pipe can hold.
MAX_PAYLOAD = 1024 * 1024
#: A sender may begin a frame while it has less than this much unconsumed on the channel.
WINDOW = 256 * 1024
#: Charged to the window beside the payload, so that tiny frames are bounded in number too.
FRAME_COST = 64

#: False in a box, where modules come from no file. It guards imports that only annotations need.
ON_GATEWAY = "__file__" in globals()

TYPE_CHECKING = False
if TYPE_CHECKING or ON_GATEWAY:
    from msgspec import Struct as Record
else:

    class Record:
        """A result with named fields. On the gateway this is `msgspec.Struct`, which checks it."""

        _fields = ()

        def __init_subclass__(cls, **struct_options):
            cls._fields += tuple(cls.__annotations__)

        def __init__(self, *values, **fields):
            if values:
                fields.update(zip(self._fields, values))
            self.__dict__ = fields


__all__ = ["Record"]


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
    """Encode a result or a message as MessagePack. Raises OverLimit if no frame can hold it."""
    packed = _pack(value)
    if len(packed) > MAX_PAYLOAD:
        raise OverLimit(f"A result or message from the box may have {MAX_PAYLOAD} bytes at most.")
    return packed


def _pack(value: object) -> bytes:
    """Uses only the widest form of each type."""
    if isinstance(value, str):
        try:
            text = value.encode()
        except UnicodeEncodeError:  # lone surrogates, as from a file name that isn't UTF-8
            text = "".join("\ufffd" if "\ud800" <= c <= "\udfff" else c for c in value).encode()
        return b"\xdb" + len(text).to_bytes(4, "big") + text
    if value is None:
        return b"\xc0"
    if isinstance(value, bool):
        return b"\xc3" if value else b"\xc2"
    if isinstance(value, int):
        return b"\xd3" + value.to_bytes(8, "big", signed=True)
    if isinstance(value, float):
        import struct

        return struct.pack(">Bd", 0xCB, value)
    if isinstance(value, bytes):
        return b"\xc6" + len(value).to_bytes(4, "big") + value
    if isinstance(value, Record):
        value = vars(value)
    if isinstance(value, dict):
        members = [_pack(key) + _pack(member) for key, member in value.items()]
        return b"\xdf" + len(value).to_bytes(4, "big") + b"".join(members)
    if isinstance(value, (list, tuple)):
        return b"\xdd" + len(value).to_bytes(4, "big") + b"".join(map(_pack, value))
    raise TypeError(f"a box can send plain values and Records, but no {type(value).__name__}")
