"""Parsing and encoding JSON-RPC 2.0 frames, batches included. No I/O happens here."""

import json
import os
from dataclasses import dataclass
from typing import Any

import msgspec

from sandbox.content.text import shorten
from schemas.config import ServerConfig
from schemas.errors import InvalidRequest, OverLimit, ParseError, RpcError
from schemas.rpc import Id, Notification, Request

_CHUNK_BYTES = 64 * 1024
MAX_ID_CHARS = 1024
MAX_MESSAGE_CHARS = 16_000
#: A frame this small can't hold enough values to matter.
_UNCOUNTED_BYTES = 8192
_BYTES_PER_VALUE = 48

_EXAMPLE = 'A request looks like {"jsonrpc":"2.0","id":1,"method":"tools:list","params":{}}'
_NO_ROOM = OverLimit(
    "The call ran, but its response doesn't fit the batch's frame. "
    "Send it alone, or connect with ?max_frame=BYTES."
)


@dataclass(frozen=True)
class Refusal:
    """A frame or batch member that is no valid request, and the error that answers it."""

    id: Id
    error: RpcError


Parsed = Request | Refusal | list[Request | Refusal]


class _Identified(msgspec.Struct):
    id: Id = None


def _encode_other(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"JSON can't hold a {type(value).__name__}")


encode = msgspec.json.Encoder(enc_hook=_encode_other).encode
_decode_request = msgspec.json.Decoder(Request).decode
_UNREADABLE = (msgspec.DecodeError, RecursionError, ValueError)


def parse(frame: bytes, limits: ServerConfig) -> tuple[Parsed, int]:
    """Return what a frame holds, and about how many bytes of memory that takes."""
    size = len(frame)
    if size > limits.max_frame_bytes:
        error = OverLimit(
            f"A frame may be {limits.max_frame_bytes} bytes (server.max_frame_bytes), and this "
            f"one is {size}. Send files in pieces, with file:upload."
        )
        return Refusal(peek_id(frame), error), 0
    if size > _UNCOUNTED_BYTES:
        values = count_values(frame, limits.max_frame_values)
        if values > limits.max_frame_values:
            error = OverLimit(
                f"A frame may hold {limits.max_frame_values} JSON values "
                "(server.max_frame_values). Send fewer at a time, or upload them as a file."
            )
            return Refusal(peek_id(frame), error), 0
        size += values * _BYTES_PER_VALUE
    return _decode(frame, limits.max_batch_size), size


def count_values(text: bytes, limit: int) -> int:
    """Count the values of a JSON text, stopping soon after `limit`.

    An empty list or object counts twice, and an object's keys don't count. If the text is no JSON,
    the count still covers all that a parser would build before it found the mistake.
    """
    values, quotes, in_string, carried = 1, 0, False, b""
    for start in range(0, len(text), _CHUNK_BYTES):
        chunk, carried = carried + text[start : start + _CHUNK_BYTES], b""
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
            carried = b"\\" if chunk.endswith(b"\\") else b""
        if in_string and b'"' not in chunk:  # most of a file's content
            continue
        pieces = chunk.split(b'"')
        structure = b"".join(pieces[in_string::2])
        values += structure.count(b",") + structure.count(b"[") + structure.count(b"{")
        quotes += len(pieces) - 1
        in_string = quotes % 2 == 1
        # In JSON a value has at most four quotes, with its key's. More can only be a mistake.
        if values > limit or quotes > 4 * (values + 1):
            break
    return values


def _decode(frame: bytes, max_batch_size: int) -> Parsed:
    try:
        return _check_id(_decode_request(frame))
    except _UNREADABLE:
        pass  # a batch, or a mistake worth a closer look
    try:
        message = msgspec.json.decode(frame)
    except RecursionError:
        return Refusal(None, ParseError("The frame is nested too deeply; 500 levels always work."))
    except _UNREADABLE as error:
        return _refuse_lone_surrogate(frame) or Refusal(
            None, ParseError(f"The frame is not JSON ({error}). {_EXAMPLE}")
        )
    if not isinstance(message, list):
        return _convert(message)
    if not message:
        return Refusal(None, InvalidRequest(f"The batch is empty. {_EXAMPLE}"))
    if len(message) > max_batch_size:
        limit = f"A batch may hold {max_batch_size} requests (server.max_batch_size)."
        return Refusal(None, OverLimit(limit))
    return [_convert(member) for member in message]


def peek_id(frame: bytes) -> Id:
    """Find the id of a frame that won't be parsed, so that its sender isn't left waiting."""
    try:
        return _id_of({"id": msgspec.json.decode(frame, type=_Identified).id})
    except _UNREADABLE:
        return None


def success(id: Id, result: object) -> bytes:
    return encode({"jsonrpc": "2.0", "id": id, "result": result})


def failure(id: Id, error: RpcError, message: str | None = None) -> bytes:
    text = shorten(message or str(error), MAX_MESSAGE_CHARS).encode(errors="replace").decode()
    return encode({"jsonrpc": "2.0", "id": id, "error": {"code": error.code, "message": text}})


def stream_event(id: Id, type: str, data: object) -> bytes:
    return encode(Notification("stream", {"id": id, "type": type, "data": data}))


class Batch:
    """Gathers a batch's responses into one frame, with room set aside for an error for each."""

    def __init__(self, ids: list[Id], max_frame: int) -> None:
        #: The bytes of the responses that wait for the rest.
        self.size = 0
        self._ids = ids
        self._responses: list[bytes] = []
        self._room = max_frame - 1 - len(self.failure(_NO_ROOM))
        if self._room < 0:
            raise OverLimit("The batch's ids alone would overflow a frame. Send fewer requests.")

    def add(self, id: Id, response: bytes) -> bytes:
        """Take one response. Return the batch's frame, which is empty until the last."""
        fallback = failure(id, _NO_ROOM)
        if len(response) - len(fallback) > self._room:
            response = fallback
        self._room -= len(response) - len(fallback)
        self._responses.append(response)
        if len(self._responses) < len(self._ids):
            self.size += len(response)
            return b""
        responses, self._responses, self.size = self._responses, [], 0
        return b"[%s]" % b",".join(responses)

    def failure(self, error: RpcError) -> bytes:
        """Return a frame that answers every member with one error."""
        return b"[%s]" % b",".join(failure(id, error) for id in self._ids)


def _convert(message: Any) -> Request | Refusal:
    try:
        return _check_id(msgspec.convert(message, Request))
    except msgspec.ValidationError as error:
        return Refusal(_id_of(message), InvalidRequest(f"Not a request: {error}. {_EXAMPLE}"))


def _check_id(request: Request) -> Request | Refusal:
    if isinstance(request.id, str) and len(request.id) > MAX_ID_CHARS:
        return Refusal(None, InvalidRequest(f"An id may have {MAX_ID_CHARS} characters."))
    return request


def _id_of(message: Any) -> Id:
    id: Id = message.get("id") if isinstance(message, dict) else None
    if isinstance(id, str):
        return id if len(id) <= MAX_ID_CHARS and id.encode(errors="ignore").decode() == id else None
    return id if type(id) in (int, float) else None


def _refuse_lone_surrogate(frame: bytes) -> Refusal | None:
    """Name half a surrogate pair, as JavaScript makes by slicing an emoji. msgspec can't."""
    if b"\\ud" not in frame and b"\\uD" not in frame:
        return None
    try:
        message = json.loads(frame.decode())  # given bytes, it would also try UTF-16
        json.dumps(message, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        cause = (
            "The frame holds a lone surrogate (half of a \\uD800-\\uDFFF pair), which is no text."
        )
        return Refusal(_id_of(message), ParseError(cause))
    except _UNREADABLE:
        pass
    return None
