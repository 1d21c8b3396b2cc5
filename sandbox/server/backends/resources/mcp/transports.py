"""The ways to an MCP server: a URL, or the stdin and stdout of a program, here or in a box."""

import os
import signal
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import httpx2
from anyio.abc import ByteReceiveStream, Process
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from sandbox.net.tail import Tail
from sandbox.net.tls import relaxed
from sandbox.server.backends import Box, HostLimits, OverLimit, ToolError, Unavailable

from .settings import McpSettings

#: A message is parsed on the event loop, and in a box anybody may have written it.
MAX_MESSAGE_BYTES = 4 * 1024 * 1024
_TOO_LONG = f"It sent a message of more than {MAX_MESSAGE_BYTES} bytes."
#: Seconds for a program to leave by itself once its stdin has closed.
_EXIT_TIMEOUT = 1
#: Kills the process group `$0` once stdin ends, as it does if the gateway is killed.
_WATCHDOG = "/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"'
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)

#: The pair of streams that the SDK's client reads and writes.
Streams = tuple[Any, Any]


@dataclass
class Program:
    """A running server."""

    send: Callable[[bytes], Awaitable[None]]
    stdout: AsyncIterator[bytes]


class _LimitedBody(httpx2.AsyncByteStream):
    """A response's body, which fails once it is longer than a message may be."""

    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for data in self._body:
            if (size := size + len(data)) > MAX_MESSAGE_BYTES:
                raise httpx2.StreamError(_TOO_LONG)  # for which the SDK fails only this call
            yield data

    async def aclose(self) -> None:
        await self._body.aclose()


async def _limit_body(response: httpx2.Response) -> None:
    """The SDK limits each event of a stream, but reads any other body whole."""
    is_stream = response.headers.get("Content-Type", "").lower().startswith("text/event-stream")
    if not (is_stream and response.is_success):
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _LimitedBody(response.stream)


@asynccontextmanager
async def over_http(settings: McpSettings) -> AsyncIterator[Streams]:
    """Connect to the URL. The operator chose it, so the boxes' network policy doesn't apply."""
    tls = relaxed(await anyio.to_thread.run_sync(httpx2.create_ssl_context))
    async with (
        httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity"} | settings.headers,  # so that sizes are true
            event_hooks={"response": [_limit_body]},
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
async def on_host(
    settings: McpSettings, directory: Path, limits: HostLimits, stderr: Tail
) -> AsyncIterator[Program]:
    """Run the command beside the gateway, with a box's limits. At the end, kill its processes."""
    async with AsyncExitStack() as stack:
        group = await stack.enter_async_context(limits.group())
        try:
            with anyio.CancelScope(shield=True):
                process = await anyio.open_process(
                    [*group.prefix, *settings.command],
                    cwd=directory,
                    env=get_default_environment() | settings.env,
                    start_new_session=True,
                )
                group.track(process.pid)
                stack.push_async_callback(_end, process, partial(group.evict, "it has ended"))
                watchdog = await anyio.open_process(
                    [*_WATCHDOG, str(process.pid)],
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env={},
                    start_new_session=True,
                )
                stack.push_async_callback(_dismiss, watchdog)
        except OSError as error:
            raise Unavailable(f"{settings.command[0]} can't be run: {error.strerror}.") from None
        assert process.stdin and process.stdout and process.stderr
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_keep_tail, process.stderr, stderr)
            tasks.start_soon(_kill_group_after_exit, process)
            yield Program(process.stdin.send, process.stdout)
            tasks.cancel_scope.cancel()


async def _keep_tail(stream: ByteReceiveStream, tail: Tail) -> None:
    async for data in stream:
        tail.add(data)


async def _kill_group_after_exit(process: Process) -> None:  # a child may be holding stdout open
    await process.wait()
    _kill_group(process.pid)


async def _end(process: Process, kill_all: Callable[[], None]) -> None:
    assert process.stdin
    with anyio.move_on_after(_EXIT_TIMEOUT, shield=True), suppress(*_BROKEN):
        await process.stdin.aclose()
        await process.wait()
    with anyio.CancelScope(shield=True):  # some, such as a browser, leave the process group
        await anyio.to_thread.run_sync(kill_all)
    _kill_group(process.pid)
    with anyio.move_on_after(_EXIT_TIMEOUT, shield=True):
        await process.aclose()


async def _dismiss(watchdog: Process) -> None:
    with anyio.CancelScope(shield=True), suppress(ProcessLookupError):
        watchdog.kill()
        await watchdog.aclose()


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
                raise OverLimit(_TOO_LONG)
            if piece.endswith(b"\n"):
                yield bytes(line)
                line.clear()
