"""A session's tools as an MCP server, whichever transport carries it."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol

import anyio
from anyio.abc import TaskGroup
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS

from gateway import __version__
from gateway.client import ConnectionLost, Event, RpcError, Stream
from gateway.mcp.content import Transcript, text_block
from sandbox.server.core.definitions import with_aliases

#: Seconds that a list of tools waits for backends to warm up. Some hosts give a server 10 to start.
WARM_UP_WAIT = 5
#: Seconds between reports on a quiet call. Hosts give up on one that is silent for 60.
HEARTBEAT_SECONDS = 5
_PROGRESS_SECONDS = 0.1
_PROGRESS_CHARS = 2000
#: Other programs move files with a client's methods. An MCP host has only tools.
_TRANSFERS = ("file:upload", "file:download")
#: How the error of a lost box ends. A model has no such method, so the bridge does it.
_CURE_OF_LOSS = "session:reset gives a new one."
_NEW_SESSION = (
    "[This call began a new session. Any earlier one's shells, pages and files are gone, "
    "apart from what it stored under a name.]"
)

Context = ServerRequestContext[Any, Any]


class Calls(Protocol):
    """What the bridge needs of a session."""

    def call(self, method: str, /, **params: Any) -> Awaitable[Any]: ...
    def stream(self, method: str, /, **params: Any) -> Stream: ...


class Bridge:
    """An MCP server whose tools are a session's.

    Args:
        reopen: Returns a session to replace one that has ended.
        may_reset: Whether to reset a session that has lost its box.
        announce: Tell the model that its session is new, as it may remember an earlier one.
    """

    _tasks: TaskGroup

    def __init__(
        self,
        session: Calls,
        reopen: Callable[[], Awaitable[Calls]] | None = None,
        *,
        may_reset: bool = True,
        announce: bool = False,
    ) -> None:
        self._session, self._reopen, self._announce = session, reopen, announce
        self._may_reset, self._must_reset = may_reset, False
        self._ended: Calls | None = None
        self._reopening = anyio.Lock(fast_acquire=True)
        self._warm = anyio.Event()
        #: Every known tool's alias, and whether a host may call it.
        self._callable: dict[str, bool] = {}
        #: Changes go to hosts' subscriptions or, before 2026-07-28, to whoever listed the tools.
        self._subscriptions = InMemorySubscriptionBus()
        self._lister: ServerSession | None = None
        listen = ListenHandler(self._subscriptions)
        self.end_subscriptions = listen.close
        self.server: Server[Any] = Server(
            "towline",
            version=__version__,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=listen,
            # No tool has parameters in headers. Unless told, the SDK lists them all at every call.
            get_tool_input_schema=lambda name: None,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Follow changes to the tools. `server` may be used inside this block."""
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._follow_changes, self._session)
            yield
            self._tasks.cancel_scope.cancel()

    async def serve(self, incoming: Any, outgoing: Any) -> None:
        """Serve the two streams of one of the SDK's transports, until they close."""
        options = self.server.create_initialization_options(NotificationOptions(tools_changed=True))
        await self.server.run(incoming, outgoing, options)

    async def _follow_changes(self, session: Calls) -> None:
        try:
            async for event in session.stream("tools:watch"):
                self._callable = {}
                await self._subscriptions.publish(ToolsListChanged())
                if self._lister:
                    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                        await self._lister.send_tool_list_changed()
                if not event.data["warming_up"]:
                    self._warm.set()
        except ConnectionLost:
            self._ended = session
        self._warm.set()

    async def _live_session(self) -> Calls:
        async with self._reopening:
            if self._ended is self._session and self._reopen:
                self._session = await self._reopen()
                self._announce, self._warm = True, anyio.Event()
                self._tasks.start_soon(self._follow_changes, self._session)
            elif self._must_reset:
                # A model can lose its box on purpose, and must not get the network back by that.
                await self._session.call("session:reset", keep_network=True)
                self._announce = True
            self._must_reset = False
        return self._session

    async def _catalogue(self, session: Calls) -> dict[str, dict[str, Any]]:
        """Return all of the session's tools by alias, and note which a host may call."""
        listed = (await session.call("tools:list"))["tools"]
        tools = {tool["name"].replace(":", "_"): tool for tool in listed}
        self._callable = {
            alias: tool["traits"]["for_models"] or tool["name"] in _TRANSFERS
            for alias, tool in tools.items()
        }
        return tools

    async def _list_tools(self, context: Context, params: object) -> types.ListToolsResult:
        try:
            session = await self._live_session()
            with anyio.move_on_after(WARM_UP_WAIT):
                await self._warm.wait()
            if context.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
                self._lister = context.session
            lean = (await session.call("tools:list", format="anthropic"))["tools"]
            catalogue = await self._catalogue(session)
        except (RpcError, ConnectionError) as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        definitions = {
            alias: tool
            for alias, tool in catalogue.items()
            if tool["name"] in _TRANSFERS and tool["available"]
        }
        definitions = {tool["name"]: tool for tool in lean} | definitions
        aliases = {tool["name"]: alias for alias, tool in catalogue.items()}
        return types.ListToolsResult(
            tools=[
                _describe(definition, catalogue[alias], aliases)
                for alias, definition in definitions.items()
                if alias in catalogue  # it may have gone between the two lists
            ]
        )

    async def _call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        session = self._session
        try:
            session = await self._live_session()
            if params.name not in self._callable:
                await self._catalogue(session)
            # The gateway's own methods, such as `ticket:create`, are no tools.
            if (
                ":" in params.name
                or "." in params.name
                or not self._callable.get(params.name, True)
            ):
                return _failure(f"No tool is named {params.name!r}.")
            call = session.stream(params.name, **params.arguments or {})
            async with anyio.create_task_group() as tasks:
                progress = _Progress(context, tasks)
                outcome = await _run(call, progress)
                tasks.cancel_scope.cancel()
            if isinstance(outcome, Exception):
                raise outcome  # out here, where no exception group wraps it
            result = types.CallToolResult(content=outcome)
        except ConnectionLost as error:
            self._ended = session
            return _failure(f"The session has ended, and this call may not have run. {error}")
        except ConnectionError as error:
            return _failure(f"The session has ended. Each call tries to open another. {error}")
        except RpcError as error:
            message = str(error)
            if self._may_reset and _CURE_OF_LOSS in message and await _has_lost_its_box(session):
                self._must_reset = True
                message = message.replace(_CURE_OF_LOSS, "The next call begins a new session.")
            result = _failure(message)
        if self._announce:
            self._announce = False
            result.content.append(text_block(_NEW_SESSION))
        return result


async def serve_stdio(session: Calls, reopen: Callable[[], Awaitable[Calls]]) -> None:
    """Serve until the host closes stdin."""
    bridge = Bridge(session, reopen)
    async with bridge.running(), stdio_server() as streams:
        await bridge.serve(*streams)


def _describe(lean: dict[str, Any], full: dict[str, Any], aliases: dict[str, str]) -> types.Tool:
    """Hosts may show a model one tool alone, so each has all of its parameters' descriptions."""
    schema, read_only = lean["input_schema"], full["traits"]["read_only"]
    for name, parameter in full["input_schema"].get("properties", {}).items():
        offered = schema.get("properties", {}).get(name)
        if isinstance(offered, dict) and "description" in parameter:
            offered["description"] = with_aliases(parameter["description"], aliases)
    return types.Tool(
        name=aliases[full["name"]],
        description=with_aliases(lean["description"], aliases),
        input_schema=schema,
        annotations=types.ToolAnnotations(read_only_hint=read_only, destructive_hint=not read_only),
    )


async def _has_lost_its_box(session: Calls) -> bool:
    """An error's words don't prove it, as they may be a file's or another server's."""
    with suppress(RpcError, ConnectionError):
        return bool((await session.call("session:info"))["box_lost"])
    return False


def _failure(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[text_block(text)], is_error=True)


async def _run(call: Stream, progress: "_Progress") -> list[types.ContentBlock] | Exception:
    transcript = Transcript()
    try:
        async with call:
            while event := await call.next_event():
                transcript.add(event)
                await progress.add(event)
            return transcript.content(await call.result())
    except (RpcError, ConnectionError) as error:
        return error


class _Progress:
    """A call's progress notifications, if its host asked for them."""

    def __init__(self, context: Context, tasks: TaskGroup) -> None:
        self._host = context.session if "progress_token" in (context.meta or {}) else None
        self._count = itertools.count(1)
        self._output = ""
        self._began = self._reported = anyio.current_time()
        if self._host:
            tasks.start_soon(self._keep_reporting)

    async def add(self, event: Event) -> None:
        data = event.data
        if event.type in ("stdout", "stderr"):  # a notification for each would slow the call
            self._output = (self._output + str(data))[-_PROGRESS_CHARS:]
        elif event.type not in ("chunk", "image"):
            await self._report(str(data.get("message", data) if isinstance(data, dict) else data))

    async def _keep_reporting(self) -> None:
        while True:
            await anyio.sleep(_PROGRESS_SECONDS)
            now = anyio.current_time()
            if self._output:
                output, self._output = self._output, ""
                await self._report(output)
            elif now - self._reported >= HEARTBEAT_SECONDS:
                await self._report(f"Still running after {now - self._began:.0f} s.")

    async def _report(self, message: str) -> None:
        if self._host:
            self._reported = anyio.current_time()
            await self._host.report_progress(next(self._count), message=message[-_PROGRESS_CHARS:])
