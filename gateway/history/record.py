"""One call as history keeps it, and as it is shown.

A record holds the frames that the call made anyway. They are taken apart only when someone reads.
"""

from collections import deque
from itertools import islice
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from gateway.rpc import jsonrpc
from schemas.rpc import Request

#: What an abridged request or result is cut to, in bytes at most.
_ABRIDGED_BYTES = 64 * 1024
_MAX_MEMBERS, _MAX_KEY_CHARS = 32, 40
#: The most bytes that JSON takes for a character, and for a member that is a number.
_CHAR_BYTES, _MEMBER_BYTES = 6, 32
_NESTED_TOO_DEEPLY = "[nested too deeply]"


class Record(Struct, gc=False):
    """A call. Its times are `time.monotonic()`'s. Nothing in it may refer back to it."""

    #: Its place among the session's calls, from 1.
    number: int
    method: str
    #: 0 for the socket that opened the session, and otherwise a number for the one that joined.
    guest: int
    began_at: float
    request: bytes
    #: The session's count of requests, events and responses, at this request.
    request_cursor: int
    #: About the bytes of memory that it holds.
    size: int
    #: Whether its input was hidden, and whether its events and result are too.
    hides_input: bool = False
    hides_output: bool = False
    abridged: bool = False
    #: Its latest events, each with its cursor, and their size.
    events: deque[tuple[int, bytes]] | None = None
    event_bytes: int = 0
    omitted_events: int = 0
    ended_at: float = 0
    #: Empty while it runs.
    response: bytes = b""
    response_cursor: int = 0

    @property
    def seconds(self) -> float | None:
        return round(self.ended_at - self.began_at, 6) if self.response else None

    def is_since(self, cursor: int) -> bool:
        """Whether it had not ended by this cursor."""
        return not 0 < self.response_cursor <= cursor


class Event(Struct):
    type: str
    data: Any


class Entry(Struct, kw_only=True, omit_defaults=True):
    """A call, as `session:history` and recordings give it."""

    call: int
    method: str
    params: Any
    #: Seconds since 1970.
    started: float
    #: None while it runs.
    seconds: float | None
    result: Any | UnsetType = UNSET
    error: Any | UnsetType = UNSET
    events: list[Event] = []
    #: How many of its first events were left out.
    omitted_events: int = 0
    #: Whether a socket that joined the session made it.
    guest: bool = False
    #: Whether long texts or lists in it were cut, or pictures left without their data.
    abridged: bool = False


class _Response(Struct):
    result: Raw = Raw()
    error: Raw = Raw()


class _EventParams(Struct):
    type: str
    data: Raw


class _EventFrame(Struct):
    params: _EventParams


_decode_request = msgspec.json.Decoder(Request).decode
_decode_response = msgspec.json.Decoder(_Response).decode
_decode_event = msgspec.json.Decoder(_EventFrame).decode


def to_entry(record: Record, epoch: float) -> Entry:
    """Take a record apart. `epoch` is the time since 1970 at which the monotonic clock read 0."""
    entry = Entry(
        call=record.number,
        method=record.method,
        params=_NESTED_TOO_DEEPLY,
        started=round(epoch + record.began_at, 6),
        seconds=record.seconds,
        omitted_events=record.omitted_events,
        guest=bool(record.guest),
        abridged=record.abridged,
    )
    try:
        if record.response:
            response = _decode_response(record.response)
            entry.result, entry.error = response.result or UNSET, response.error or UNSET
        events = (_decode_event(frame).params for _, frame in record.events or ())
        entry.events = [Event(event.type, event.data) for event in events]
        entry.params = Raw(jsonrpc.encode(_decode_request(record.request).params))
    except RecursionError:
        entry.abridged = True
    return entry


def fit_entry(entry: Entry, room: int) -> bytes:
    """Encode an entry in `room` bytes, of at least 512 KiB: without its events, or abridged."""
    if len(encoded := jsonrpc.encode(entry)) > room:
        entry.omitted_events += len(entry.events)
        entry.events = []
        if len(encoded := jsonrpc.encode(entry)) > room:
            entry.params, entry.abridged = abridge(entry.params), True
            entry.result = abridge(entry.result)
            encoded = jsonrpc.encode(entry)
    return encoded


def plain_request(frame: bytes) -> bytes:
    """A request without whatever else its sender put in the frame."""
    try:
        return jsonrpc.encode(_decode_request(frame))
    except RecursionError:
        return jsonrpc.encode(Request("2.0", _NESTED_TOO_DEEPLY))


def abridge_frame(frame: bytes) -> bytes:
    return jsonrpc.encode(abridge(Raw(frame)))


def abridge(value: Any, room: int = _ABRIDGED_BYTES) -> Any:
    """Cut a JSON value down to about `room` bytes. Numbers and flags near its top all stay."""
    if isinstance(value, Raw):
        try:
            value = msgspec.json.decode(value)
        except (RecursionError, msgspec.DecodeError):  # or a number that no float holds
            return _NESTED_TOO_DEEPLY
    if isinstance(value, str):
        half = room // _CHAR_BYTES // 2
        if len(value) <= max(2 * half, _MAX_KEY_CHARS):
            return value
        return f"{value[:half]}[{len(value) - 2 * half} characters cut]{value[len(value) - half :]}"
    if not isinstance(value, dict | list):
        return value
    members = list(islice(value.values() if isinstance(value, dict) else value, _MAX_MEMBERS))
    room -= _MEMBER_BYTES * (len(members) + 1)
    if room < 0:
        return type(value)()
    share = room // max(sum(isinstance(m, str | dict | list) and bool(m) for m in members), 1)
    members = [abridge(member, share) for member in members]
    if isinstance(value, list):
        return members
    cut = {key[:_MAX_KEY_CHARS]: member for key, member in zip(value, members, strict=False)}
    if "mime" in cut and "data" in cut and cut["data"] != value["data"]:
        cut["data"] = None  # part of a picture is no picture
    return cut
