"""Running one program in the box, with exact bytes of any size both ways."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TypedDict

import msgspec

from .calls import Dispatcher, Stream
from .errors import RpcError

DEFAULT_MAX_OUTPUT = 256 * 1024 * 1024
_CHUNK_BYTES = 512 * 1024
_CHUNKS_IN_FLIGHT = 4


class ExecOptions(TypedDict, total=False):
    #: Absolute, or from the session's.
    cwd: str | None
    #: Variables to add to the box's.
    env: Mapping[str, str] | None
    #: A name or a number, with an optional `:group`.
    user: str | None
    stdin: bytes | str | None
    #: Seconds until it is killed, with all that it started. By default there is no limit.
    timeout: float | None
    #: How many bytes to keep, of stdout and of stderr each.
    max_output: int


class Completed(msgspec.Struct, frozen=True):
    """A program that has run to its end."""

    stdout: bytes
    stderr: bytes
    #: 128 + N after signal N, 124 after a timeout, and 126 or 127 if it could not be started.
    exit_code: int
    timed_out: bool
    #: Whether it printed more than `max_output`.
    truncated: bool
    #: The limit of the box that was met, if one was: `memory`, `processes` or `disk`.
    limit: str | None


async def execute(
    dispatcher: Dispatcher, command: Sequence[str] | str, options: ExecOptions
) -> Completed:
    given = options.get("stdin") or b""
    stdin = given.encode() if isinstance(given, str) else given
    has_more = len(stdin) > _CHUNK_BYTES
    params = {
        "max_output": DEFAULT_MAX_OUTPUT,
        **options,
        "argv": ["bash", "-c", command] if isinstance(command, str) else list(command),
        "env": dict(options.get("env") or {}),
        "stdin": stdin[:_CHUNK_BYTES],
        "more_stdin": has_more,
        "encoding": "base64",
        "stream": True,
    }
    output: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
    async with Stream(dispatcher, "bash:exec", params) as call:
        feeding = asyncio.create_task(_feed(dispatcher, call, stdin)) if has_more else None
        try:
            while event := await call.next_event():
                if event.type in output:
                    output[event.type].append(msgspec.convert(event.data, bytes))
            result = await call.result()
        finally:
            if feeding:
                feeding.cancel()
    return msgspec.convert(result | {name: b"".join(output[name]) for name in output}, Completed)


async def _feed(dispatcher: Dispatcher, call: Stream, stdin: bytes) -> None:
    """Send all but the first chunk, until the program stops reading. A failure fails the call."""
    chunks: deque[Stream] = deque()
    try:
        for offset in range(_CHUNK_BYTES, len(stdin), _CHUNK_BYTES):
            if len(chunks) == _CHUNKS_IN_FLIGHT and not (await chunks.popleft().result())["open"]:
                return
            end = offset + _CHUNK_BYTES
            params = {"call": call.id, "data": stdin[offset:end], "eof": end >= len(stdin)}
            chunks.append(Stream(dispatcher, "bash:feed", params))
            await chunks[-1].start()
        while chunks:
            await chunks.popleft().result()
    except (RpcError, ConnectionError) as error:
        dispatcher.cancel(call)
        call.end(None, error)
    finally:
        for chunk in chunks:
            chunk.cancel()
