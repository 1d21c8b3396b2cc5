"""The log: readable or JSON, marked with session and call ids, and free of secrets."""

import json
import logging
import queue
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

from gateway.telemetry.redaction import redact
from sandbox.context import current_call, current_session_id
from schemas.config import LogConfig

#: Lines that may wait for a stalled stderr. Later ones are dropped, so that sessions never wait.
_BACKLOG = 10_000
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), 127)}

#: Below a warning, these print whole URLs, headers or messages, credentials included.
_VERBOSE_LIBRARIES = (
    *("websockets", "asyncio", "asyncssh", "docker", "mcp"),
    *("urllib3", "httpx", "httpcore", "httpx2", "httpcore2"),
)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        call = current_call.get()
        marks = {"session": current_session_id.get(), "call": call.id if call else None}
        marks = {name: value for name, value in marks.items() if value is not None}
        message = redact(record.getMessage())
        trace = redact(self.formatException(record.exc_info)) if record.exc_info else ""
        if self._as_json:
            fields = {"time": time, "level": record.levelname.lower(), **marks, "message": message}
            return json.dumps(fields | ({"traceback": trace} if trace else {}))
        marked = "".join(f"{name}={value!s:.40} " for name, value in marks.items())
        # Callers choose ids and much else, and must not be able to forge a line.
        line = f"{time[:-6]}Z {record.levelname:7} {marked}{message}".translate(_CONTROL_CHARACTERS)
        return f"{line}\n{trace}".rstrip()


class _DroppingQueueHandler(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


@contextmanager
def logging_to_stderr(config: LogConfig) -> Iterator[None]:
    """Send the log to stderr from a thread, so that a slow reader never blocks the event loop."""
    lines: queue.Queue[logging.LogRecord] = queue.Queue(_BACKLOG)
    handler = _DroppingQueueHandler(lines)
    handler.setFormatter(_Formatter(config.format == "json"))
    logging.basicConfig(level=config.level.upper(), handlers=[handler], force=True)
    for library in _VERBOSE_LIBRARIES:
        logging.getLogger(library).setLevel(logging.WARNING)
    writer = QueueListener(lines, logging.StreamHandler(sys.stderr))
    writer.start()
    try:
        yield
    finally:
        with suppress(queue.Full):
            writer.stop()
