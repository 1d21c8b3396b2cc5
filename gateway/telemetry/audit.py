"""The audit log: a JSON line before each call starts, and one when it ends."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import anyio

from gateway.rpc import jsonrpc
from gateway.rpc.call import Call
from gateway.telemetry.redaction import redact
from sandbox.concurrency.background import open_background
from sandbox.config import ConfigFile
from sandbox.content.text import shorten
from schemas.errors import Unavailable

logger = logging.getLogger(__name__)

MAX_TEXT_CHARS = 4000
_MAX_MEMBERS, _MAX_DEPTH = 32, 2
_MAX_BACKLOG_BYTES = 64 * 1024 * 1024
_WRITE_TIMEOUT = 10
_RETRY_SECONDS = 1


class _AppendOnlyFile:
    """Only its owner can read it, and it is opened anew when logrotate has moved it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = self._open()

    def append(self, data: bytes) -> None:
        """Write all of `data`, or raise OSError and leave no part of it."""
        if self._was_moved():
            old, self._descriptor = self._descriptor, self._open()
            os.close(old)
        written = 0
        try:
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        except OSError:
            if written:
                with suppress(OSError):  # a pipe can't take anything back
                    end = os.lseek(self._descriptor, 0, os.SEEK_CUR)
                    os.ftruncate(self._descriptor, end - written)
            raise

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def _was_moved(self) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._descriptor))
        except FileNotFoundError:
            return True


@dataclass
class _Write:
    """The lines that go to the file together."""

    #: Each line, and its call if that waits for it.
    lines: list[tuple[bytes, Call | None]] = field(default_factory=list)
    done: anyio.Event = field(default_factory=anyio.Event)


class AuditLog:
    """One thread writes whatever has gathered since its last write, for all sockets."""

    def __init__(self, file: ConfigFile) -> None:
        try:
            self._file = _AppendOnlyFile(file.resolve(file.config.server.audit_log or ""))
        except OSError as error:
            raise file.error(("server", "audit_log"), str(error)) from None
        self._next = _Write()
        self._backlog_bytes = 0
        #: Why the last write failed, if it did.
        self._problem: str | None = None
        self._wanted = anyio.Event()

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Write for as long as the block lasts, and then what is left."""
        async with open_background() as background:
            background.keep_running(self._write_forever)
            yield
            with anyio.move_on_after(_WRITE_TIMEOUT):
                await self._next_write().done.wait()

    async def started(self, call: Call, session: str, token: str, params: object) -> None:
        """Return once the call is on record, or raise Unavailable."""
        facts = {"session": session, "token": token, "id": call.id, "params": _abridge(params)}
        has_room = self._backlog_bytes < _MAX_BACKLOG_BYTES
        if call.method == "call:cancel":  # it only stops work, so no disk may hold it up
            call.audited = has_room
            if has_room:
                self._add(_line("start", call, **facts), None)
            return
        if has_room:
            call.audited = True
            write = self._add(_line("start", call, **facts), call)
            with anyio.move_on_after(_WRITE_TIMEOUT):
                await write.done.wait()
            if write.done.is_set() and call.audited:
                return
        raise Unavailable(
            f"The audit log can't be written ({self._problem or 'it has fallen behind'}), "
            "and no call runs unrecorded. Try later."
        )

    def ended(self, call: Call, seconds: float) -> None:
        self._add(_line("end", call, code=call.code, seconds=round(seconds, 6)), None)

    def _add(self, line: bytes, waiting: Call | None) -> _Write:
        self._next.lines.append((line, waiting))
        self._backlog_bytes += len(line)
        return self._next_write()

    def _next_write(self) -> _Write:
        self._wanted.set()
        return self._next

    async def _write_forever(self) -> None:
        thread = anyio.CapacityLimiter(1)  # its own, so that other work in threads can't delay it
        while True:
            with anyio.move_on_after(_RETRY_SECONDS if self._problem else None):
                await self._wanted.wait()
            write, self._next, self._wanted = self._next, _Write(), anyio.Event()
            data = b"".join(line for line, _ in write.lines)
            try:
                await anyio.to_thread.run_sync(
                    self._file.append, data, limiter=thread, abandon_on_cancel=True
                )
            except OSError as error:
                self._fail(write, error)
            else:
                if self._problem and data:
                    logger.warning("The audit log can be written again")
                    self._problem = None
            self._backlog_bytes -= len(data)
            write.done.set()

    def _fail(self, write: _Write, error: OSError) -> None:
        """Refuse the calls that wait for a write. Keep the lines about those that have run."""
        if not self._problem:
            logger.error("The audit log can't be written, so calls are refused: %s", error)
        self._problem = error.strerror
        kept = bytearray()
        for line, waiting in write.lines:
            if waiting and waiting.running:
                waiting.audited = False
            else:
                kept += line
        self._backlog_bytes += len(kept)
        self._next.lines.insert(0, (bytes(kept), None))


def _line(event: str, call: Call, **facts: object) -> bytes:
    entry = {"time": datetime.now(UTC), "event": event, "call": call.number, "method": call.method}
    return jsonrpc.encode(entry | facts) + b"\n"


def _abridge(value: object, depth: int = 0) -> object:
    if isinstance(value, str):
        return shorten(redact(value), MAX_TEXT_CHARS)
    if not isinstance(value, dict | list):
        return value
    if depth >= _MAX_DEPTH or len(value) > _MAX_MEMBERS:
        return f"[{len(value)} members]"
    if isinstance(value, list):
        return [_abridge(member, depth + 1) for member in value]
    return {key[:100]: _abridge(member, depth + 1) for key, member in value.items()}
