"""The audit log: a JSON line before each call starts, and one when it ends."""

import logging
import math
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import anyio

from gateway.rpc import jsonrpc
from gateway.rpc.call import Call
from gateway.rpc.observer import CallObserver, hide_secrets
from gateway.telemetry.files import append_whole
from gateway.telemetry.redaction import redact
from sandbox.concurrency.background import open_background
from sandbox.config import ConfigFile
from sandbox.content.text import shorten
from sandbox.server.core.tool import Tool
from schemas.errors import Unavailable

logger = logging.getLogger(__name__)

MAX_TEXT_CHARS = 4000
_MAX_MEMBERS, _MAX_DEPTH = 32, 2
_MAX_BACKLOG_BYTES = 64 * 1024 * 1024
_WRITE_TIMEOUT = 10
_RETRY_SECONDS = 1


class _AppendOnlyFile:
    """A file that only its owner can read, and that is opened anew when logrotate has moved it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = self._open()

    def append(self, data: bytes) -> None:
        """Write all of `data`, or raise OSError and leave no part of it."""
        if self._was_moved():
            old, self._descriptor = self._descriptor, self._open()
            os.close(old)
        append_whole(self._descriptor, data)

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

    #: Each line, and its call if it is a `start` line.
    lines: list[tuple[bytes, Call | None]] = field(default_factory=list)
    done: anyio.Event = field(default_factory=anyio.Event)


class AuditLog(CallObserver):
    """The log of all sockets. One thread writes whatever has gathered since its last write."""

    def __init__(self, file: ConfigFile) -> None:
        try:
            self._file = _AppendOnlyFile(file.resolve(file.config.server.audit_log or ""))
        except OSError as error:
            raise file.error(("server", "audit_log"), str(error)) from None
        self._shows_secrets = file.config.server.audit_private_params
        self._next = _Write()
        #: The calls that have a `start` line, and so need an `end` line.
        self._started: set[Call] = set()
        #: When the write that is under way counts as hung.
        self._deadline = math.inf
        self._backlog_bytes = 0
        #: Why the last write failed, if it did.
        self._problem: str | None = None
        self._wanted = anyio.Event()

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """Write for as long as the block lasts, and then what is left."""
        async with open_background() as background:
            background.keep_running(self._write_forever)
            try:
                yield
            finally:
                with anyio.move_on_after(_WRITE_TIMEOUT):
                    await self._next_write().done.wait()

    def call_started(self, call: Call, tool: Tool) -> None:
        if not tool.traits["audited"] or self._backlog_bytes >= _MAX_BACKLOG_BYTES:
            return
        session = call.caller.live.session
        params = call.params if self._shows_secrets else hide_secrets(tool, call.params)
        facts = {
            "session": session.id,
            "token": call.caller.grant.token,
            "owner": {"token": session.owner.token, "name": session.owner.visible_name},
            "id": call.id,
            "params": _abridge(params),
        }
        self._started.add(call)
        self._add(_line("start", call, tool, facts), call)

    def call_ended(self, call: Call) -> None:
        if call.tool and call in self._started:
            self._started.remove(call)
            facts = {"code": call.code, "seconds": round(call.ended_at - call.began_at, 6)}
            self._add(_line("end", call, call.tool, facts), None)

    async def record_or_refuse(self, calls: list[Call]) -> None:
        """Wait until calls that have just begun are in the file, and refuse any that aren't."""
        calls = [call for call in calls if call.tool and call.tool.traits["audited"]]
        if not calls:
            return
        write = self._next_write()
        with anyio.move_on_at(min(self._deadline, anyio.current_time() + _WRITE_TIMEOUT)):
            await write.done.wait()
        for call in calls:
            if not write.done.is_set() or call not in self._started:
                cause = self._problem or "it has fallen behind"
                call.refuse(
                    Unavailable(
                        f"The audit log can't be written ({cause}), and no call runs unrecorded. "
                        "Try later."
                    )
                )

    def _add(self, line: bytes, starting: Call | None) -> None:
        self._next_write().lines.append((line, starting))
        self._backlog_bytes += len(line)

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
            self._deadline = anyio.current_time() + _WRITE_TIMEOUT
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
            self._deadline = math.inf
            write.done.set()

    def _fail(self, write: _Write, error: OSError) -> None:
        """Drop the lines of calls that will now be refused. Keep the others for another try."""
        if not self._problem:
            logger.error("The audit log can't be written, so calls are refused: %s", error)
        self._problem = error.strerror
        kept = bytearray()
        for line, starting in write.lines:
            if starting and not starting.ended:
                self._started.remove(starting)
            else:
                kept += line
        self._backlog_bytes += len(kept)
        self._next.lines.insert(0, (bytes(kept), None))


def _line(event: str, call: Call, tool: Tool, facts: Mapping[str, object]) -> bytes:
    entry = {"time": datetime.now(UTC), "event": event, "call": call.number, "method": tool.name}
    return jsonrpc.encode({**entry, **facts}) + b"\n"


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
