"""The ways to an MCP server: a URL, or the stdin and stdout of a program, here or in a box."""

import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import httpx2
from anyio.abc import ByteReceiveStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from sandbox.net.tail import Tail
from sandbox.net.tls import relaxed
from sandbox.server.backends import Box, OverLimit, ToolError, Unavailable

from .settings import McpSettings

#: A message is parsed on the event loop, and in a box anybody may have written it.
MAX_MESSAGE_BYTES = 4 * 1024 * 1024
#: Seconds for a program to leave by itself once its stdin has closed.
_EXIT_TIMEOUT = 1
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)

#: The pair of streams that the SDK's client reads and writes.
Streams = tuple[Any, Any]


@dataclass
class Program:
    """A running server."""

    send: Callable[[bytes], Awaitable[None]]
    stdout: AsyncIterator[bytes]


@asynccontextmanager
async def over_http(settings: McpSettings) -> AsyncIterator[Streams]:
    """Connect to the URL. The operator chose it, so the boxes' network policy doesn't apply."""
    tls = relaxed(await anyio.to_thread.run_sync(httpx2.create_ssl_context))
    async with (
        httpx2.AsyncClient(
            headers=settings.headers,
            verify=tls,
            timeout=httpx2.Timeout(None, connect=settings.start_timeout),
            limits=httpx2.Limits(max_connections=None),  # or some sessions' calls delay others'
        ) as client,
        streamable_http_client(
            settings.url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def on_host(settings: McpSettings, directory: Path, stderr: Tail) -> AsyncIterator[Program]:
    """Run the command beside the gateway. At the end, kill it and its process group."""
    try:
        process = await anyio.open_process(
            settings.command,
            cwd=directory,
            env=get_default_environment() | settings.env,
            start_new_session=True,
        )
    except OSError as error:
        raise Unavailable(f"{settings.command[0]} can't be run: {error.strerror}.") from None
    assert process.stdin and process.stdout and process.stderr

    async def keep_tail(stream: ByteReceiveStream) -> None:
        async for data in stream:
            stderr.add(data)

    async def kill_group_after_exit() -> None:  # a child may be holding stdout open
        await process.wait()
        _kill_group(process.pid)

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_tail, process.stderr)
            tasks.start_soon(kill_group_after_exit)
            yield Program(process.stdin.send, process.stdout)
            tasks.cancel_scope.cancel()
    finally:
        with anyio.move_on_after(_EXIT_TIMEOUT, shield=True), suppress(*_BROKEN):
            await process.stdin.aclose()
            await process.wait()
        _kill_group(process.pid)
        with anyio.move_on_after(_EXIT_TIMEOUT, shield=True):
            await process.aclose()


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


@asynccontextmanager
async def in_box(settings: McpSettings, box: Box, stderr: Tail) -> AsyncIterator[Program]:
    """Run the command in a box. At the end, kill it and all that it started."""
    with await box.spawn(settings.command, env=settings.env) as process:

        async def stdout() -> AsyncIterator[bytes]:
            async for name, data in process.output():
                if name == "stdout":
                    yield data
                else:
                    stderr.add(data)

        yield Program(process.stream.send, stdout())


@asynccontextmanager
async def over_stdio(starting: AbstractAsyncContextManager[Program]) -> AsyncIterator[Streams]:
    """Exchange a message a line with a program. Raises ToolError once it has stopped."""
    received, incoming = anyio.create_memory_object_stream[SessionMessage]()
    outgoing, to_send = anyio.create_memory_object_stream[SessionMessage]()

    async def read(program: Program) -> None:
        async for line in _lines(program.stdout):
            with suppress(ValueError, *_BROKEN):  # many servers also print a banner or a log here
                message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
                await received.send(SessionMessage(message))
            await anyio.lowlevel.checkpoint()
        await anyio.sleep(0.05)  # for the last of its stderr, and of its responses
        raise ToolError("It exited.")

    async def write(program: Program) -> None:
        with suppress(*_BROKEN):  # `read` reports it
            async for item in to_send:
                line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                await program.send(line.encode() + b"\n")

    with received, incoming, outgoing, to_send:
        async with starting as program, anyio.create_task_group() as tasks:
            tasks.start_soon(read, program)
            tasks.start_soon(write, program)
            yield incoming, outgoing
            tasks.cancel_scope.cancel()


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    line = bytearray()
    async for chunk in chunks:
        for piece in chunk.splitlines(keepends=True):
            line += piece
            if len(line) > MAX_MESSAGE_BYTES:
                raise OverLimit(f"It sent a message of more than {MAX_MESSAGE_BYTES} bytes.")
            if piece.endswith(b"\n"):
                yield bytes(line)
                line.clear()
