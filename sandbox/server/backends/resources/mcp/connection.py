"""A connection to an MCP server, which is made at first use and again after any failure."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx2
from anyio import TaskHandle
from mcp import Client, MCPError, types
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from sandbox.net.tail import Tail
from sandbox.server.backends import (
    Background,
    Box,
    Emit,
    HostLimits,
    OverLimit,
    TimedOut,
    ToolError,
    Unavailable,
)

from . import transports
from .settings import McpSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_TOOLS = 1000
#: Seconds for a server to show that it still answers, after a call has run out of time.
_PROBE_TIMEOUT = 3
_WAITING_REPORTS = 16
_REPORT_CHARS = 2000


class _Run:
    """One process of the server, or one session with it."""

    task: TaskHandle[None]

    def __init__(self) -> None:
        self.client: Client | None = None
        #: Set once it has a client, or has failed.
        self.started = anyio.Event()
        self.stopping = anyio.Event()
        self.cause = "It was stopped."
        self.stderr = Tail()


class Connection:
    """One session's server, or the shared one.

    Args:
        box: Where the command runs. None is the gateway's host.
        on_change: Is called when the server has started, or says that its tools have changed.
    """

    def __init__(
        self,
        name: str,
        settings: McpSettings,
        directory: Path,
        limits: HostLimits,
        background: Background,
        box: Box | None = None,
        on_change: Callable[[], object] | None = None,
    ) -> None:
        self._name, self._settings, self._directory = name, settings, directory
        self._background, self._box, self._on_change = background, box, on_change
        self._limits = limits
        self._run: _Run | None = None

    async def list_tools(self) -> list[types.Tool]:
        async def all_pages(client: Client) -> list[types.Tool]:
            tools: list[types.Tool] = []
            cursor = None
            while True:
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor) or len(tools) > MAX_TOOLS:
                    return tools

        tools = await self._request(all_pages, self._settings.start_timeout)
        if len(tools) > MAX_TOOLS:
            raise OverLimit(f"The MCP server {self._name} has more than {MAX_TOOLS} tools.")
        return tools

    async def call(self, tool: str, arguments: dict[str, Any], emit: Emit) -> types.CallToolResult:
        """Call a tool. A client that is slow misses progress, and never holds the server up."""
        reports, waiting = anyio.create_memory_object_stream[str](_WAITING_REPORTS)

        async def note(progress: float, total: float | None, message: str | None) -> None:
            amount = f"{progress:g} of {total:g}" if total else f"{progress:g}"
            with suppress(anyio.WouldBlock, anyio.ClosedResourceError, anyio.BrokenResourceError):
                reports.send_nowait((message or amount)[:_REPORT_CHARS])

        async def relay() -> None:
            async for message in waiting:
                await emit("progress", {"message": message})

        async with waiting, anyio.create_task_group() as tasks, reports:
            tasks.start_soon(relay)
            result = await self._request(
                lambda client: client.call_tool(tool, arguments, progress_callback=note),
                self._settings.timeout,
            )
        return result  # noqa: RET504 (mypy allows that a task group may swallow an error)

    async def close(self) -> None:
        if run := self._run:
            await self._stop(run)

    async def _request(self, send: Callable[[Client], Awaitable[T]], timeout: float) -> T:
        with suppress(SessionNotFoundError):  # a server that has restarted, and ran nothing
            return await self._attempt(send, timeout)
        try:
            return await self._attempt(send, timeout)
        except SessionNotFoundError:
            raise ToolError(f"The MCP server {self._name} keeps losing its session.") from None

    async def _attempt(self, send: Callable[[Client], Awaitable[T]], timeout: float) -> T:
        server = f"The MCP server {self._name}"
        if self._run is None or self._run.stopping.is_set():
            self._run = _Run()
            self._run.task = self._background.start(self._hold, self._run)
        run = self._run
        await run.started.wait()
        if run.client is None:
            raise Unavailable(f"{server} did not start. {await self._explain(run)}")
        try:
            with anyio.move_on_after(timeout):
                return await send(run.client)
        except SessionNotFoundError:
            await self._stop(run)
            raise
        except (ConnectionClosedError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not run.stopping.is_set():
                raise ToolError(f"{server} broke the protocol: {error}") from None
            await self._stop(run)
            raise ToolError(
                f"{server} was lost, with whatever it held. The next call connects anew. "
                + await self._explain(run)
            ) from None
        except MCPError as error:
            raise ToolError(f"{server} answered: {error}") from None
        except ValidationError:
            raise ToolError(f"{server} sent an answer that is not valid MCP.") from None
        late = f"{server} did not answer in {timeout:g} s."
        with anyio.move_on_after(_PROBE_TIMEOUT), suppress(MCPError, ValidationError, RuntimeError):
            await run.client.list_tools()
            raise TimedOut(late)
        await self._stop(run)
        raise TimedOut(f"{late} It hung, and was stopped. The next call connects anew.")

    async def _stop(self, run: _Run) -> None:
        run.stopping.set()
        run.task.cancel()
        await run.task.wait()

    async def _explain(self, run: _Run) -> str:
        """Say why a run has ended. On the host, stderr may hold secrets or others' calls."""
        stderr = await run.stderr.text() if self._box else ""
        return f"{run.cause} {stderr}".rstrip()

    async def _hold(self, run: _Run) -> None:
        """Keep the client open. It must be entered and left by one task."""
        client = Client(
            self._transport(run.stderr),
            cache=None,
            validate_tool_results=False,  # it would match the server's patterns on the event loop
            message_handler=self._receive_notification,
        )
        timeout = self._settings.start_timeout
        try:
            with anyio.move_on_after(timeout) as starting:
                async with client:
                    starting.deadline = math.inf
                    run.client = client
                    run.started.set()
                    try:
                        await self._follow_changes(client)
                        await anyio.sleep_forever()
                    finally:
                        run.stopping.set()
            run.cause = f"It did not answer in {timeout:g} s (start_timeout)."
        except Exception as error:
            run.cause = _cause(error)
            if not self._box:  # whose stderr is the session's own business
                said = await run.stderr.text()
                logger.warning("The MCP server %s failed. %s %s", self._name, run.cause, said)
        finally:
            run.stopping.set()
            run.started.set()

    def _transport(self, stderr: Tail) -> AbstractAsyncContextManager[transports.Streams]:
        settings = self._settings
        if settings.url:
            return transports.over_http(settings)
        if self._box:
            return transports.over_stdio(transports.in_box(settings, self._box, stderr))
        return transports.over_stdio(
            transports.on_host(settings, self._directory, self._limits, stderr)
        )

    async def _follow_changes(self, client: Client) -> None:
        if self._on_change:
            self._on_change()
            if client.protocol_version in MODERN_PROTOCOL_VERSIONS:  # which must be asked to tell
                with suppress(MCPError, SubscriptionLost):
                    async with client.listen(tools_list_changed=True) as changes:
                        async for _ in changes:
                            self._on_change()

    async def _receive_notification(self, message: object) -> None:
        if self._on_change and isinstance(message, types.ToolListChangedNotification):
            self._on_change()


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ToolError | MCPError):
        return str(error)
    if isinstance(error, httpx2.ConnectError):
        return f"Its URL can't be reached: {error}."
    return f"The connection failed ({type(error).__name__})."  # the message may quote a secret
