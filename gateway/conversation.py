"""A client's dealings with its session: frames come in, calls run, and frames go out."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

import anyio
from anyio.abc import TaskGroup
from msgspec import UNSET

from gateway import jsonrpc
from gateway.batch import Batch
from gateway.call import Call, Send
from gateway.jsonrpc import Refusal
from sandbox.context import current_session_id
from sandbox.server.core.runtime import Runtime
from sandbox.server.core.session import Session
from sandbox.server.core.tool import Tool
from schemas.errors import OverLimit
from schemas.rpc import Id, Params, Request
from schemas.server_config import ServerConfig

logger = logging.getLogger(__name__)


class Conversation:
    """It knows nothing of sockets: `send` delivers a frame, and waits while the client is slow."""

    _tasks: TaskGroup

    def __init__(
        self,
        runtime: Runtime,
        methods: Mapping[str, Tool],
        limits: ServerConfig,
        send: Send,
        max_frame: int,
    ) -> None:
        self.runtime = runtime
        self.session = Session(runtime)
        self.max_frame = max_frame
        #: The calls that are running.
        self.calls: set[Call] = set()
        self._methods = methods
        self._limits = limits
        self._send = send
        # A call counts against the limits until its response has been sent.
        self._calls_in_flight = self._bytes_in_flight = 0
        self._call_ended: anyio.Event | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """However the block ends, the calls are cancelled and then the session is cleaned up."""
        current_session_id.set(self.session.id)
        logger.info("Session opened")
        async with anyio.create_task_group() as self._tasks:
            try:
                yield
            finally:
                self._tasks.cancel_scope.cancel()
                await self._end_session(self.session, set(self.calls))

    async def receive(self, frame: bytes) -> None:
        """Start the calls in a frame. Only a refusal makes this wait."""
        limits = self._limits
        if len(frame) > limits.max_frame_bytes:
            error = OverLimit(
                f"A frame may be {limits.max_frame_bytes} bytes (server.max_frame_bytes), and "
                f"this one is {len(frame)}. Send files in pieces, with file:upload."
            )
            await self._send(jsonrpc.failure(jsonrpc.peek_id(frame), error))
            return
        parsed = jsonrpc.parse(frame, limits.max_batch_size)
        if not isinstance(parsed, list):
            await self._admit(parsed, len(frame), None)
            return
        try:
            batch = Batch([m.id for m in parsed if m.id is not UNSET], self.max_frame)
        except OverLimit as error:
            await self._send(jsonrpc.failure(None, error))
            return
        for member in parsed:
            await self._admit(member, len(frame) // len(parsed), batch)

    async def reset(self, caller: Call) -> None:
        """Give later calls a new session, and end the old one with its calls."""
        old, self.session = self.session, Session(self.runtime)
        logger.info("Session reset, and now %s", self.session.id)
        await self._end_session(old, {call for call in self.calls if call.number < caller.number})

    async def _admit(self, member: Request | Refusal, size: int, batch: Batch | None) -> None:
        if isinstance(member, Refusal):
            await self._answer(member.id, jsonrpc.failure(member.id, member.error), batch)
            return
        call = Call(member, self._send, self.max_frame)
        excess = self._excess(size)
        if excess and member.method != "call:cancel":
            if call.answered:
                await self._answer(call.id, jsonrpc.failure(call.id, excess), batch)
            return
        self.calls.add(call)
        self._calls_in_flight += 1
        self._bytes_in_flight += size
        if excess:  # cancelling is the way out, so it takes no room
            await self._run(call, member.params, size, batch)
        else:
            self._tasks.start_soon(self._run, call, member.params, size, batch, name="call")

    def _excess(self, size: int) -> OverLimit | None:
        limits = self._limits
        if self._calls_in_flight >= limits.max_calls_in_flight:
            limit = f"{limits.max_calls_in_flight} calls in flight (server.max_calls_in_flight)"
        elif self._bytes_in_flight and self._bytes_in_flight + size > limits.max_bytes_in_flight:
            limit = f"{limits.max_bytes_in_flight} bytes in flight (server.max_bytes_in_flight)"
        else:
            return None
        return OverLimit(f"A session may have {limit}. Wait for a response, or cancel a call.")

    async def _run(self, call: Call, params: Params, size: int, batch: Batch | None) -> None:
        try:
            current_session_id.set(self.session.id)
            try:
                response = await call.perform(partial(self._dispatch, call, params))
            finally:
                self.calls.remove(call)
                if self._call_ended:
                    self._call_ended.set()
            if call.answered:
                await self._answer(call.id, response, batch)
        finally:
            self._calls_in_flight -= 1
            self._bytes_in_flight -= size

    async def _dispatch(self, call: Call, params: Params) -> object:
        if method := self._methods.get(call.method):
            return await method.run(method.check(params), {"conversation": self, "call": call})
        entry = self.runtime.registry.find(call.method, self._methods)
        return await self.session.call(entry, params, call)

    async def _answer(self, id: Id, response: bytes, batch: Batch | None) -> None:
        if frame := batch.add(id, response) if batch else response:
            await self._send(frame)

    async def _end_session(self, session: Session, calls: set[Call]) -> None:
        for call in calls:
            call.cancel()
        # A tool that is stuck in a thread must not keep the session alive for ever.
        with anyio.move_on_after(self._limits.cleanup_timeout, shield=True):
            while not calls.isdisjoint(self.calls):
                if self._call_ended is None or self._call_ended.is_set():
                    self._call_ended = anyio.Event()
                await self._call_ended.wait()
        with anyio.CancelScope(shield=True):
            await session.end()
        logger.info("Session closed")
