"""The gateway's side of `bash:exec`: feeding programs, and gathering or streaming their output."""

import base64
import codecs
from contextlib import suppress
from typing import Literal, NamedTuple

import anyio
import msgspec
from msgspec import UNSET, Struct, UnsetType

from sandbox.concurrency.background import open_background
from sandbox.in_box import STDERR
from sandbox.server.backends import (
    Box,
    Channel,
    Connection,
    Emit,
    InvalidParams,
    LimitName,
    ToolError,
)
from sandbox.server.backends.resources.bash.in_box.execution import execute

Encoding = Literal["utf-8", "base64"]

#: Room in a frame for all but the output.
_ENVELOPE_BYTES = 4096
#: What one event carries. As base64, it fits the smallest frame.
_EVENT_BYTES = 512 * 1024
#: How much of the end of stderr may tell of a limit.
_COMPLAINT_BYTES = 4096


class ExecResult(Struct):
    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool
    #: Whether the end of the output was dropped, for `max_output` or to fit the frame.
    truncated: bool
    #: The limit of the box that was met, if one was.
    limit: LimitName | None
    #: Why connections have failed, if any have.
    network_errors: list[str] | UnsetType = UNSET


class Command(NamedTuple):
    """The arguments of `execute`."""

    argv: list[str]
    cwd: str | None
    env: dict[str, str]
    user: str | None
    timeout: float | None


class _Output:
    """One of a program's output streams, up to a number of bytes."""

    def __init__(self, name: str, encoding: Encoding, emit: Emit | None, room: int | None) -> None:
        self.kept = bytearray()
        self.truncated = False
        self._name, self._emit, self._room = name, emit, room
        self._is_text = encoding == "utf-8"
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    async def write(self, data: bytes) -> None:
        if self._room is not None:
            self.truncated |= len(data) > self._room
            data = data[: self._room]
            self._room -= len(data)
        if self._emit is None:
            self.kept += data
            return
        for start in range(0, len(data), _EVENT_BYTES):
            piece = data[start : start + _EVENT_BYTES]
            await self._emit(self._name, self._decoder.decode(piece) if self._is_text else piece)

    async def finish(self) -> None:
        """Send the last character, if it was left unfinished."""
        if self._emit and (rest := self._decoder.decode(b"", final=True)):
            await self._emit(self._name, rest)

    def shorten(self) -> None:
        del self.kept[len(self.kept) * 3 // 4 :]
        self.truncated = True

    def __str__(self) -> str:
        if self._is_text:
            return self.kept.decode(errors="replace")
        return base64.b64encode(self.kept).decode()


class _Input:
    """A program's stdin. Pieces wait until it has room, and keep their order."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.sender, self.pieces = anyio.create_memory_object_stream[tuple[bytes, bool]]()

    async def pass_on(self, channel: Channel, first: bytes, eof: bool) -> None:
        with self.pieces, suppress(anyio.BrokenResourceError):  # the program has ended
            await channel.send(first)
            while not eof:
                data, eof = await self.pieces.receive()
                await channel.send(data)
            await channel.send_eof()

    def close(self) -> None:
        self.pieces.close()
        self.sender.close()


class Executions:
    """Runs a session's programs, and knows their input by the id of the call."""

    def __init__(self, box: Box) -> None:
        self._box = box
        self._inputs: dict[tuple[Connection, object], _Input] = {}

    async def run(
        self,
        command: Command,
        emit: Emit,
        *,
        stdin: str,
        more_stdin: bool,
        encoding: Encoding,
        stream: bool,
        max_output: int | None,
    ) -> ExecResult:
        first, key = _decode(stdin, encoding), (emit.connection, emit.id)
        if more_stdin and key in self._inputs:
            raise InvalidParams("Another bash:exec with this id is waiting for its input.")
        if not stream:
            max_output = emit.max_frame if max_output is None else min(max_output, emit.max_frame)
        stdout = _Output("stdout", encoding, emit if stream else None, max_output)
        stderr = _Output("stderr", encoding, emit if stream else None, max_output)
        given = _Input(encoding)
        if more_stdin:  # before any await, as the next piece may be right behind this call
            self._inputs[key] = given
        try:
            with await self._box.open(execute, *command) as channel:
                async with open_background() as background:
                    background.start(given.pass_on, channel, first, not more_stdin)
                    with suppress(ToolError):  # `result` raises it, in no exception group
                        complaint = await _receive(channel, stdout, stderr)
                ending = await channel.result()
        finally:
            given.close()
            if more_stdin:
                del self._inputs[key]
        limit = await self._box.limit_reached(complaint) if ending.exit_code else None
        failed_work = " ".join([*command.argv, complaint]) if ending.exit_code else ""
        network_errors = await self._box.network_errors(failed_work) or UNSET
        while True:
            truncated = stdout.truncated or stderr.truncated
            result = ExecResult(
                str(stdout),
                str(stderr),
                ending.exit_code,
                ending.timed_out,
                truncated,
                limit,
                network_errors,
            )
            if len(msgspec.json.encode(result)) <= emit.max_frame - _ENVELOPE_BYTES:
                return result
            max(stdout, stderr, key=lambda output: len(output.kept)).shorten()

    async def feed(self, connection: Connection, call: object, data: str, eof: bool) -> bool:
        """Give a program more input, and return whether it was still taking any."""
        if given := self._inputs.get((connection, call)):
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await given.sender.send((_decode(data, given.encoding), eof))
                return True
        return False


async def _receive(channel: Channel, stdout: _Output, stderr: _Output) -> str:
    """Take a program's output, and return the last piece of its stderr."""
    last_error = b""
    while frame := await channel.next_frame():
        kind, data = frame
        await (stderr if kind == STDERR else stdout).write(data)
        if kind == STDERR:
            last_error = data[-_COMPLAINT_BYTES:]
    await stdout.finish()
    await stderr.finish()
    return last_error.decode(errors="replace")


def _decode(text: str, encoding: Encoding) -> bytes:
    try:
        return text.encode() if encoding == "utf-8" else msgspec.convert(text, bytes)
    except msgspec.ValidationError:
        raise InvalidParams('The input is not base64, though `encoding` is "base64".') from None
