"""The audit log: a JSON line when each call starts, and one when it ends."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from logging.handlers import QueueListener, WatchedFileHandler
from queue import SimpleQueue
from typing import IO, Any

from gateway import jsonrpc
from gateway.call import Call
from gateway.logs import redact
from sandbox.config import ConfigFile
from sandbox.text import shorten
from schemas.errors import Unavailable

MAX_TEXT_CHARS = 4000
_MAX_MEMBERS, _MAX_DEPTH = 32, 2
_BACKLOG = 100_000


class _PrivateFile(WatchedFileHandler):
    """Only its owner can read it, and it is opened anew when logrotate has moved it."""

    def _open(self) -> Any:
        descriptor = os.open(self.baseFilename, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        stream: IO[str] = os.fdopen(descriptor, "a", encoding="utf-8")
        return stream


class AuditLog:
    def __init__(self, file: ConfigFile) -> None:
        self._lines: SimpleQueue[logging.LogRecord] = SimpleQueue()
        try:
            self._file = _PrivateFile(file.resolve(file.config.server.audit_log or ""))
        except OSError as error:
            raise file.mistake(("server", "audit_log"), str(error)) from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        writer = QueueListener(self._lines, self._file)
        writer.start()
        try:
            yield
        finally:
            writer.stop()
            self._file.close()

    def started(self, call: Call, session: str, token: str, params: object) -> None:
        if self._lines.qsize() > _BACKLOG:
            raise Unavailable(
                "The audit log can't keep up, and no call runs unrecorded. Try later."
            )
        self._write(
            "start", call, session=session, token=token, id=call.id, params=_abridge(params)
        )

    def ended(self, call: Call, seconds: float) -> None:
        self._write("end", call, code=call.code, seconds=round(seconds, 6))

    def _write(self, event: str, call: Call, **facts: object) -> None:
        time = datetime.now(UTC)
        entry = {"time": time, "event": event, "call": call.number, "method": call.method, **facts}
        self._lines.put(logging.makeLogRecord({"msg": jsonrpc.encode(entry).decode()}))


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
