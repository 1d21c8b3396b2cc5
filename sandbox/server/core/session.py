"""A session: one box, and the resources that its calls have opened."""

import secrets
import time
from collections.abc import Awaitable
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from anyio import TaskHandle

from sandbox.boxes.options import NO_OPTIONS, BoxOptions
from sandbox.context import Connection, Emit, current_session_id
from sandbox.options import check_options
from sandbox.owner import Owner
from sandbox.server.core.backend_host import BackendHost
from sandbox.server.core.registry import RegisteredTool
from sandbox.server.core.runtime import Runtime
from sandbox.server.core.tool import Tool
from schemas.errors import Cancelled, InvalidParams, TimedOut, ToolError, Unavailable
from schemas.rpc import Params

INITIALIZE_TIMEOUT = 600
#: How long the end of a session waits for an `initialize` before it goes on without it.
_INITIALIZE_GRACE = 0.5


class Resource:
    """One session's use of one backend: its state, and the order of its calls.

    `initialize` and `cleanup` run in the background, so that a cancelled call can't cut one short.
    The locks are first come, first served, which is what keeps calls in order of arrival.
    """

    def __init__(self, host: BackendHost, session: "Session") -> None:
        self._host = host
        self._worker_id, self._owner, self._box = session.id, session.owner, session.box
        self._runtime = session.runtime

        #: What `initialize` returned, for as long as a `cleanup` is owed.
        self.info: dict[str, Any] | None = None
        self.opened_at = 0.0
        self._options: object = None
        self._ended = False
        self._hook: TaskHandle[None] | None = None
        #: Each connection's ordered calls line up here first, so a slow client delays only itself.
        self._lanes: WeakKeyDictionary[Connection, anyio.Lock] = WeakKeyDictionary()
        self._turn = anyio.Lock(fast_acquire=True)  # held through an ordered call
        self._gate = anyio.Lock(fast_acquire=True)  # held while opening or closing
        self._concurrent_calls: dict[anyio.CancelScope, anyio.Event] = {}

    async def call(self, tool: Tool, arguments: dict[str, Any], context: dict[str, Any]) -> Any:
        """Run a tool, in its turn if it is ordered, and open the resource first if need be."""
        emit: Emit = context["emit"]
        if tool.ordered:
            async with self._lane(emit.connection):
                await emit.wait_for_room()  # or results would pile up for a slow client
                async with self._turn:
                    context["session_info"] = await self.open(emit)
                    return await tool.run(arguments, context)
        context["session_info"] = await self.open(emit)
        with anyio.CancelScope() as scope:
            self._concurrent_calls[scope] = anyio.Event()
            try:
                return await tool.run(arguments, context)
            finally:
                self._concurrent_calls.pop(scope).set()
        raise Cancelled(f"The call was cancelled, as {self._host.name} was closed.")

    async def open(self, emit: Emit, options: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the session's state, making it if need be."""
        if self.info is not None and options is None and not self._gate.locked():
            return self.info
        host = self._host
        async with self._gate:
            await host.readiness.wait()
            await self._hook_done()
            if self.info is not None:
                if options and self._check(options) != self._options:
                    raise ToolError(
                        f"{host.name} is already open with other options. Call session:close first."
                    )
                return self.info
            self._options = self._check(options or {})
            self.opened_at = time.monotonic()
            failures: list[Exception] = []
            self._hook = self._runtime.hooks.start(self._initialize, emit, failures)
            await self._hook_done()
            if self.info is None:
                raise failures[0] if failures else Cancelled("The session has ended.")
            return self.info

    async def close(self, connection: Connection) -> None:
        """Clean up after the ordered calls that came earlier. Concurrent ones are cancelled."""
        async with self._lane(connection), self._turn, self._gate:
            for scope in self._concurrent_calls:
                scope.cancel()
            for finished in list(self._concurrent_calls.values()):
                await finished.wait()
            await self._hook_done()
            await self._release()

    async def end(self) -> None:
        """Clean up for good, once the session's calls have been cancelled."""
        with anyio.move_on_after(_INITIALIZE_GRACE):
            await self._hook_done()
        self._ended = True
        await self._release()

    def _lane(self, connection: Connection) -> anyio.Lock:
        if connection not in self._lanes:
            self._lanes[connection] = anyio.Lock(fast_acquire=True)
        return self._lanes[connection]

    def _check(self, options: dict[str, Any]) -> object:
        return check_options(self._host.name, self._host.backend.Options, options)

    async def _initialize(self, emit: Emit, failures: list[Exception]) -> None:
        host = self._host
        try:
            with anyio.move_on_after(INITIALIZE_TIMEOUT) as deadline:
                info = await host.call_hook(
                    "initialize",
                    *(self._worker_id, host.backend.config),
                    session_owner=self._owner,
                    box=self._box,
                    emit=emit,
                    options=self._options,
                )
            if deadline.cancelled_caught:
                raise TimedOut(f"{host.name} did not start in {INITIALIZE_TIMEOUT} s.")
        except Exception as error:
            failures.append(error)
            return
        info = {} if info is None else info
        if self._ended:  # nobody is left to do it
            await self._clean_up(info)
        else:
            self.info = info

    async def _release(self) -> None:
        if self.info is not None:
            info, self.info = self.info, None
            self._hook = self._runtime.hooks.start(self._clean_up, info)
            await self._hook_done()

    async def _clean_up(self, info: dict[str, Any]) -> None:
        timeout = self._runtime.cleanup_timeout
        await self._host.finish("cleanup", self._worker_id, info, timeout=timeout)

    async def _hook_done(self) -> None:
        if self._hook:
            await self._hook.wait()
            self._hook = None


class Session:
    """A box and the resources opened beside it. Each starts at first need, so a new one is free."""

    def __init__(
        self, runtime: Runtime, owner: Owner, box_options: BoxOptions = NO_OPTIONS
    ) -> None:
        self.id = secrets.token_hex(8)
        self.owner = owner
        self.box = runtime.boxes.new_box(owner, box_options)
        self.runtime = runtime
        self._resources: dict[str, Resource] = {}
        #: The `session_info` of API tools, by name.
        self._api_state: dict[str, dict[str, Any]] = {}

    @property
    def open_resources(self) -> list[str]:
        return [name for name, resource in self._resources.items() if resource.info is not None]

    def call(self, entry: RegisteredTool, params: Params, emit: Emit) -> Awaitable[Any]:
        """Check a caller's params, and return the running tool."""
        tool = entry.tool
        arguments = tool.check(params)
        context = {
            "worker_id": self.id,
            "box": self.box,
            "emit": emit,
            "session_owner": self.owner,
        }
        if entry.host:
            return self._resource(entry.host).call(tool, arguments, context)
        if entry.problem:
            raise Unavailable(f"{tool.name} is unavailable: {entry.problem}")
        if "session_info" in tool.supplied:
            context["session_info"] = self._api_state.setdefault(tool.name, {})
        return tool.run(arguments, context)

    async def open_resource(self, name: str, options: dict[str, Any], emit: Emit) -> None:
        if name == "box":
            await self.box.start(BoxOptions.parse(options) if options else None)
        else:
            await self._resource(self.runtime.registry.find_host(name)).open(emit, options)

    async def close_resource(self, name: str, emit: Emit) -> None:
        if name == "box":
            raise InvalidParams(
                "The box lasts as long as its session. session:reset gives a new one."
            )
        await self._resource(self.runtime.registry.find_host(name)).close(emit.connection)

    async def end(self) -> None:
        """Clean up every resource, newest first, and then the box. Cancel its calls before this."""
        current_session_id.set(self.id)
        for resource in sorted(self._resources.values(), key=lambda r: -r.opened_at):
            await resource.end()
        self._api_state.clear()
        await self.box.destroy()

    def _resource(self, host: BackendHost) -> Resource:
        if host.name not in self._resources:
            self._resources[host.name] = Resource(host, self)
        return self._resources[host.name]
