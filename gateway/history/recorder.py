"""Writing sessions to disk. No call waits for it, and each that can't be written is counted."""

import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import msgspec
from msgspec.structs import asdict

from gateway.history import recordings
from gateway.history.record import Record, to_entry
from gateway.history.recordings import FORMAT, CallLine, End, Gap, Header
from gateway.rpc import jsonrpc
from gateway.telemetry.files import append_whole
from gateway.telemetry.redaction import redact
from sandbox.concurrency.background import open_background
from sandbox.concurrency.notifier import Notifier
from sandbox.config import ConfigFile
from sandbox.owner import Owner
from schemas.config import MIB

if TYPE_CHECKING:
    from gateway.sessions.live import LiveSession

logger = logging.getLogger(__name__)

#: What may wait to be written. Past half of it, only sessions with little waiting may add more.
_MAX_BACKLOG_BYTES, _SMALL_BACKLOG_BYTES = 128 * MIB, MIB
#: Seconds for which calls gather before they are written.
_GATHER_SECONDS = 0.1
_SECONDS_TO_FINISH = 10
#: What a file counts for at the least.
_BLOCK_BYTES = 4096
#: The owners under a token may each use this part of its quota.
_OWNERS_SHARE = 10
#: A token's folder is measured again after this many seconds, or 50 times what that took.
_MEASURE_SECONDS = 1
_WARNING_SECONDS = 60
_BEHIND = "the disk was too slow"


@dataclass(eq=False)
class Recording:
    """One session's file."""

    header: Header
    owner: Owner
    epoch: float
    #: Calls that wait to be written, and counts of those that were dropped between them.
    waiting: list[Record | int] = field(default_factory=list)
    waiting_bytes: int = 0
    ended: float | None = None
    is_reset: bool = False
    # The rest belongs to the writing thread.
    written: int = 0
    missed: int = 0
    #: The missed calls that the file doesn't tell of yet, by reason.
    untold: Counter[str] = field(default_factory=Counter)


class Recorder:
    """Records every session. One thread writes what has gathered since its last round."""

    def __init__(self, file: ConfigFile) -> None:
        #: The calls that were not recorded since the gateway started, by token.
        self.missed: Counter[str] = Counter()
        self._root = recordings.recordings_directory(file)
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise file.error(("history", "record"), str(error)) from None
        self._replica = file.config.server.replica
        self._quota = file.config.history.quota_mb * MIB
        self._reserve = file.config.storage.reserve_mb * MIB
        self._due: set[Recording] = set()
        self._backlog_bytes = 0
        self._is_writing = False
        self._change = Notifier()
        #: By token: when to measure again, and the bytes in its folder and in each owner's.
        self._usage: dict[str, tuple[float, Counter[Path]]] = {}
        self._quiet_until = 0.0

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Write for as long as the block lasts, and then what is left."""
        async with open_background() as background:
            background.keep_running(self._write_forever)
            try:
                yield
            finally:
                with anyio.move_on_after(_SECONDS_TO_FINISH):
                    while self._due or self._is_writing:
                        await self._change.wait()

    def begin(self, session_id: str, live: "LiveSession", epoch: float, began: float) -> Recording:
        owner = live.session.owner
        started = round(epoch + began, 6)
        names = (session_id, owner.token, owner.visible_name, live.label, self._replica)
        return Recording(Header(FORMAT, *names, started), owner, epoch)

    def add(self, recording: Recording, record: Record) -> None:
        waiting, size = recording.waiting, record.size + record.event_bytes
        is_small = recording.waiting_bytes < _SMALL_BACKLOG_BYTES
        if self._backlog_bytes < (_MAX_BACKLOG_BYTES if is_small else _MAX_BACKLOG_BYTES // 2):
            if not record.response:  # it may yet change, while the thread reads it
                record = copy(record)
                record.events = copy(record.events)
            waiting.append(record)
            recording.waiting_bytes += size
            self._backlog_bytes += size
        elif waiting and isinstance(waiting[-1], int):
            waiting[-1] += 1
        else:
            waiting.append(1)
        self._due.add(recording)
        self._change.notify()

    def finish(self, recording: Recording, *, is_reset: bool) -> None:
        recording.is_reset = is_reset
        recording.ended = round(recording.epoch + time.monotonic(), 6)
        self._due.add(recording)
        self._change.notify()

    async def _write_forever(self) -> None:
        thread = anyio.CapacityLimiter(1)  # its own, so that other work in threads can't delay it
        while True:
            while not self._due:
                await self._change.wait()
            await anyio.sleep(_GATHER_SECONDS)
            due, self._due, size = self._due, set(), self._backlog_bytes
            work = [(recording, recording.waiting, recording.ended) for recording in due]
            for recording in due:
                recording.waiting, recording.waiting_bytes = [], 0
            self._is_writing = True
            try:
                self.missed += await anyio.to_thread.run_sync(
                    self._write_all, work, limiter=thread, abandon_on_cancel=True
                )
            finally:
                self._backlog_bytes -= size
                self._is_writing = False
                self._change.notify()

    # In the thread

    def _write_all(
        self, work: list[tuple[Recording, list[Record | int], float | None]]
    ) -> Counter[str]:
        """Write a round, and return the calls that it missed, by token."""
        missed: Counter[str] = Counter()
        for recording, waiting, ended in work:
            before = recording.missed
            self._write(recording, waiting, ended)
            missed[recording.owner.token] += recording.missed - before
        return missed

    def _write(
        self, recording: Recording, waiting: list[Record | int], ended: float | None
    ) -> None:
        """Append what there is room for. A gap or an end may pass the quota, but no new file."""
        folder = recordings.owner_directory(self._root, recording.owner)
        path = folder / f"{recording.header.session}.jsonl"
        before = (recording.written, recording.missed, recording.untold.copy())
        try:
            usage = self._measure(recording.owner.token)
            room, shortage = self._room(recording.owner, folder, usage)
            is_new = not path.exists() or not path.stat().st_size
            if is_new and (recording.written or recording.missed > recording.untold.total()):
                recording.missed += recording.written
                recording.written = 0
                recording.untold = Counter({"they were deleted": recording.missed})
            lines = self._lines(recording, waiting, room, shortage)
            if is_new and not lines:
                return
            if ended:
                end = End(ended, recording.written, recording.missed, recording.is_reset)
                lines += [*_gaps(recording), _line(end)]
            data = b"".join([_line(recording.header), *lines] if is_new else lines)
            _append(path, data)
        except OSError as error:
            recording.written, recording.missed, recording.untold = before
            calls = sum(item if isinstance(item, int) else 1 for item in waiting)
            self._miss(recording, calls, f"the file could not be written ({error.strerror})")
            return
        size = len(data) + _BLOCK_BYTES * is_new
        usage.update({folder: size, folder.parent: size})

    def _lines(
        self, recording: Recording, waiting: list[Record | int], room: int, shortage: str
    ) -> list[bytes]:
        lines: list[bytes] = []
        for item in waiting:
            if isinstance(item, int):
                self._miss(recording, item, _BEHIND)
                continue
            try:
                line = _line(CallLine(**asdict(to_entry(item, recording.epoch))))
            except (RecursionError, ValueError):
                self._miss(recording, 1, "a call could not be put as JSON")
                continue
            if len(line) > room:
                self._miss(recording, 1, shortage)
            else:
                lines += [*_gaps(recording), line]
                room -= len(line)
                recording.written += 1
        return lines

    def _room(self, owner: Owner, folder: Path, usage: Counter[Path]) -> tuple[int, str]:
        """The bytes that an owner may still write, and what stops it then."""
        disk = shutil.disk_usage(self._root)
        # Twice the reserve, so that recordings never bring boxes to it.
        spare = disk.free - 2 * min(self._reserve, disk.total // 10)
        limits = [
            (spare, "the disk is nearly full (storage.reserve_mb)"),
            (self._quota - usage[folder.parent], "the token's quota is full (history.quota_mb)"),
        ]
        if owner.name is not None:
            share = self._quota // _OWNERS_SHARE - usage[folder]
            limits.append((share, "the owner's tenth of the quota is full (history.quota_mb)"))
        return min(limits)

    def _measure(self, token: str) -> Counter[Path]:
        """A token's use of the disk, measured now and then: others write and delete there too."""
        began = time.monotonic()
        if token not in self._usage or began > self._usage[token][0]:
            usage: Counter[Path] = Counter()
            folder = recordings.token_directory(self._root, token)
            for path, status in recordings.stat_all(folder, "*/*.jsonl"):
                usage[path.parent] += status.st_size + _BLOCK_BYTES
            usage[folder] = usage.total()
            now = time.monotonic()
            self._usage[token] = (now + max(_MEASURE_SECONDS, 50 * (now - began)), usage)
        return self._usage[token][1]

    def _miss(self, recording: Recording, calls: int, reason: str) -> None:
        if calls:
            recording.missed += calls
            recording.untold[reason] += calls
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_SECONDS
            session = recording.header.session
            logger.error("Calls are going unrecorded, in %s for one, as %s", session, reason)


def _gaps(recording: Recording) -> list[bytes]:
    lines = [_line(Gap(calls, reason)) for reason, calls in recording.untold.items()]
    recording.untold.clear()
    return lines


def _line(value: object) -> bytes:
    line = jsonrpc.encode(value)
    if redact(text := line.decode()) != text:
        line = jsonrpc.encode(_redacted(msgspec.json.decode(line)))
    # A plugin's result may be JSON that it had already, with line breaks between its values.
    return line.replace(b"\n", b" ") + b"\n"


def _redacted(value: object) -> object:
    """A JSON value without the configuration's secrets, which a call may have been given."""
    if isinstance(value, dict):
        return {redact(key): _redacted(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value


def _append(path: Path, data: bytes) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    try:
        descriptor = os.open(path, flags, 0o600)
    except FileNotFoundError:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, flags, 0o600)
    try:
        append_whole(descriptor, data)
    finally:
        os.close(descriptor)
