"""The folder of recordings, and their format. Everything here blocks.

STORAGE/recordings/TOKEN/OWNER/SESSION.jsonl, where TOKEN and OWNER are `Owner.key`s.

A file is a header, then calls and gaps, and then an end unless its gateway was killed. Only the
gateway that holds a session writes its file, so replicas can share the folder without locks.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from gateway.history.record import Entry, abridge
from gateway.rpc import jsonrpc
from sandbox.config import ConfigFile
from sandbox.owner import Owner
from schemas.errors import InvalidParams, Unavailable

FORMAT = 1
#: No header or end is longer.
_EDGE_BYTES = 8192


class Header(Struct, tag_field="type", tag="session"):
    format: int
    session: str
    token: str
    owner: str | None
    label: str | None
    replica: str | None
    #: Seconds since 1970.
    started: float


class CallLine(Entry, tag_field="type", tag="call"):
    """A call, written when it has ended."""


class Gap(Struct, tag_field="type", tag="gap"):
    """Calls that were not recorded."""

    missed: int
    reason: str


class End(Struct, tag_field="type", tag="end", omit_defaults=True):
    ended: float
    calls: int
    missed: int
    #: Whether `session:reset` ended it, so that its socket went on with another session.
    reset: bool = False


class Summary(Struct):
    session: str
    token: str
    owner: str | None
    label: str | None
    started: float
    size: int
    #: These three are None if it has no end: it still runs, or it was cut off.
    ended: float | None
    calls: int | None
    missed: int | None


class _Format(Struct):
    format: int


def recordings_directory(file: ConfigFile) -> Path:
    return file.storage_directory / "recordings"


def token_directory(root: Path, token: str) -> Path:
    return root / Owner(token).key


def owner_directory(root: Path, owner: Owner) -> Path:
    return token_directory(root, owner.token) / owner.key


def stat_all(root: Path, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    for path in root.glob(pattern):
        with suppress(FileNotFoundError):  # it has just been deleted
            yield path, path.stat()


def summarize(path: Path) -> Summary | None:
    """Describe a recording by its first and last lines. None if it is gone, or has no header."""
    try:
        with path.open("rb") as file:
            header = msgspec.json.decode(file.readline(_EDGE_BYTES), type=Header)
            size = os.fstat(file.fileno()).st_size
            file.seek(max(size - _EDGE_BYTES, 0))
            last = file.read(_EDGE_BYTES).removesuffix(b"\n").rpartition(b"\n")[2]
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    start = (header.session, header.token, header.owner, header.label, header.started, size)
    try:
        end = msgspec.json.decode(last, type=End) if last.startswith(b'{"type":"end"') else None
    except msgspec.DecodeError:
        end = None
    return Summary(*start, *((end.ended, end.calls, end.missed) if end else (None, None, None)))


def read_lines(path: Path, offset: int, limit: int, room: int) -> tuple[list[Raw], int | None]:
    """Return whole lines from a byte offset, in `room` bytes, and the offset of any more."""
    lines: list[Raw] = []
    with path.open("rb") as file:
        with suppress(msgspec.DecodeError):  # the header was cut off, and no line is returned
            found = msgspec.json.decode(file.readline(), type=_Format).format
            if found > FORMAT:
                raise Unavailable(f"The recording has format {found}, from a later Towline.")
        file.seek(max(offset - 1, 0))
        if offset and file.read(1) != b"\n":
            raise InvalidParams("`offset` must be 0, or the `next` of an earlier page.")
        for line in file:
            if not line.endswith(b"\n"):  # it is being written, or its gateway was killed
                break
            if lines and (len(lines) == limit or len(line) > room):
                return lines, offset
            offset += len(line)
            lines.append(_checked(line, room))
            room -= len(lines[-1]) + 1
    return lines, None


def _checked(line: bytes, room: int) -> Raw:
    try:
        line.decode()
        members = msgspec.json.decode(line, type=dict[str, Raw])
    except (ValueError, RecursionError):
        return Raw(jsonrpc.encode(Gap(1, "the line is damaged")))
    if len(line) <= room:
        return Raw(line[:-1])
    cut = {name: abridge(member) for name, member in members.items()}
    return Raw(jsonrpc.encode(cut | {"abridged": True}))
