"""A resource: what one session holds of one backend, from `initialize` to `cleanup`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import anyio
import msgspec
from anyio import TaskHandle

from sandbox.context import Connection, Emit
from sandbox.options import check_options
from sandbox.server.core.backend_host import BackendHost
from sandbox.server.core.saved_state import SavedResource
from sandbox.server.core.tool import Tool
from schemas.errors import Cancelled, OverLimit, TimedOut, ToolError, Unavailable

if TYPE_CHECKING:
    from sandbox.server.core.session import Session

logger = logging.getLogger(__name__)

#: Seconds for `initialize`, `checkpoint` or `restore`.
HOOK_TIMEOUT = 600
MAX_STATE_MIB = 256
_KINDS = {kind.code: kind for kind in (OverLimit, TimedOut, Unavailable)}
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
        self._runtime, self._storage = session.runtime, session.storage

        #: What `initialize` returned, for as long as a `cleanup` is owed.
        self.info: dict[str, Any] | None = None
        self.opened_at = 0.0
        #: What a checkpoint had of it, until it is opened with that or closed.
        self.saved: SavedResource | None = None
        self._options: object = None
        self._given_options: dict[str, Any] = {}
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
        if not tool.ordered:
            context["session_info"] = await self.open(emit)
            return await self._run_concurrently(tool, arguments, context)
        async with self._lane(emit.connection):
            await emit.wait_for_room()  # or results would pile up for a slow client
            async with self._turn:
                context["session_info"] = await self.open(emit)
                if not tool.traits["waits"]:
                    return await tool.run(arguments, context)
            return await self._run_concurrently(tool, arguments, context)

    async def _run_concurrently(
        self, tool: Tool, arguments: dict[str, Any], context: dict[str, Any]
    ) -> Any:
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
            self._given_options = options or (self.saved.options if self.saved else {})
            self._options = self._check(self._given_options)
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
            self.saved = None
            await self._release()

    async def save(self, not_saved: list[str]) -> SavedResource | None:
        """Return what a checkpoint is to keep of it, and add to `not_saved` what it can't."""
        host = self._host
        async with self._turn, self._gate:
            await self._hook_done()
            if self.info is None:
                return self.saved
            losses: list[str] = []
            if host.is_stateful and not host.overrides("checkpoint"):
                losses.append("all of its state, as it has no checkpoint hook")
            with self._explaining("saved, so no checkpoint was made", "to leave it out"):
                state = await host.call_hook(
                    "checkpoint", self._worker_id, self.info, box=self._box, not_saved=losses
                )
                packed = b"" if state is None else msgspec.msgpack.encode(state)
                if len(packed) > MAX_STATE_MIB << 20:
                    raise OverLimit(f"It is larger than the limit of {MAX_STATE_MIB} MiB.")
            not_saved += (f"{host.name}: {loss}" for loss in losses)
            options = self._given_options
            return SavedResource(options, packed) if options or packed else None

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
            with anyio.move_on_after(HOOK_TIMEOUT) as deadline:
                info = await host.call_hook(
                    "initialize",
                    *(self._worker_id, host.backend.config),
                    session_owner=self._owner,
                    box=self._box,
                    emit=emit,
                    options=self._options,
                )
            if deadline.cancelled_caught:
                raise TimedOut(f"{host.name} did not start in {HOOK_TIMEOUT} s.")
        except Exception as error:
            failures.append(error)
            return
        info = {} if info is None else info
        try:
            await self._restore(info)
        except ToolError as error:
            failures.append(error)
        finally:
            if failures or self._ended:  # nobody else will do it
                await self._clean_up(info)
            else:
                self.info, self.saved = info, None

    async def _restore(self, info: dict[str, Any]) -> None:
        host = self._host
        if self.saved is None or self._ended or not host.overrides("restore"):
            return
        with self._explaining("restored", "to start it afresh"):
            if packed := await self._storage.read_state(self.saved):
                state = msgspec.msgpack.decode(packed, type=host.state_type)
                await host.call_hook("restore", self._worker_id, info, state, box=self._box)

    @contextmanager
    def _explaining(self, outcome: str, purpose: str) -> Iterator[None]:
        """Give a hook its time, and turn its failure into a ToolError that names the way on."""
        name = self._host.name
        try:
            with anyio.move_on_after(HOOK_TIMEOUT):
                yield
                return
            raise TimedOut(f"It took more than {HOOK_TIMEOUT} s.")
        except Exception as error:
            kind, cause = ToolError, "It hit a bug, and the gateway's log has the details."
            if isinstance(error, ToolError):
                kind, cause = _KINDS.get(error.code, ToolError), str(error)
            else:
                logger.exception("The state of %s could not be %s", name, outcome)
            raise kind(
                f"The state of {name} could not be {outcome}. {cause} "
                f"Call again, or session:close {name} {purpose}."
            ) from None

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
