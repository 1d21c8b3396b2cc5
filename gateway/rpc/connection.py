"""One client's dealings with a session: frames come in, calls run, and frames go out."""

import time
from contextlib import nullcontext

import anyio
from anyio.abc import TaskGroup
from msgspec import UNSET
from websockets import CloseCode

from gateway.rpc import jsonrpc
from gateway.rpc.batch import Batch
from gateway.rpc.call import Call
from gateway.rpc.caller import Caller
from gateway.rpc.flow_control import FlowControl
from gateway.rpc.inline import ReentrantScope, waited_for
from gateway.rpc.jsonrpc import Refusal
from gateway.transport.websocket import FrameTransport
from sandbox.context import Connection, current_session_id
from schemas.errors import OverLimit
from schemas.rpc import Id, Request

#: How long a socket whose calls never have to wait is served before the others get a turn.
_TURN_SECONDS = 0.001
_MEMBERS_PER_TURN = 16
_CANCEL = "call:cancel"


class Conversation:
    """The owner's conversation ends the session when it ends. A guest's ends only its own calls."""

    _tasks: TaskGroup
    _flow: FlowControl

    def __init__(self, caller: Caller, line: FrameTransport) -> None:
        #: The close code and reason for the socket.
        self.goodbye: tuple[int, str] = (CloseCode.NORMAL_CLOSURE, "")
        self._caller = caller
        self._line = line
        self._connection = Connection()
        self._limits = caller.state.config
        self._bytes_in_flight = 0

    async def run(self) -> None:
        """Serve until the client leaves or is hung up on. Then cancel its calls and clean up."""
        live = self._caller.live
        current_session_id.set(live.session.id)
        async with anyio.create_task_group() as self._tasks:
            self._flow = FlowControl(self._line, self._limits.max_unsent_bytes, self._tasks)
            live.participants[self._hang_up] = self._caller.grant
            try:
                self._start_reading()
                await anyio.sleep_forever()
            finally:
                for callback in list(self._connection.on_close):
                    callback()
                del live.participants[self._hang_up]
                if self._caller.is_owner:
                    await live.end()

    def _hang_up(self, code: int, reason: str) -> None:
        self.goodbye = (code, reason)
        self._tasks.cancel_scope.cancel()

    def _start_reading(self) -> None:
        self._tasks.start_soon(self._read, name="conversation")

    async def _read(self) -> None:
        """Run each call right here. Only if one has to wait does a new task take over the reading.

        Starting a task costs more than a quick call does, and this way it delays no slow one.
        """
        turn_ends = time.monotonic() + _TURN_SECONDS
        with ReentrantScope() as scope:
            while True:
                frame = await self._line.receive_frame()
                if frame is None:
                    self._tasks.cancel_scope.cancel()
                    return
                parsed, size = jsonrpc.parse(frame, self._limits)
                if isinstance(parsed, Request) and not self._excess(size):
                    work = self._run(self._admit(parsed, size, scope), None)
                    if await waited_for(work, self._start_reading):
                        return
                elif isinstance(parsed, list):
                    await self._start_batch(parsed, size)
                else:
                    await self._start_or_refuse(parsed, size, None)
                if time.monotonic() > turn_ends:
                    await anyio.lowlevel.checkpoint()
                    turn_ends = time.monotonic() + _TURN_SECONDS

    async def _start_batch(self, members: list[Request | Refusal], size: int) -> None:
        try:
            batch = Batch([m.id for m in members if m.id is not UNSET], self._caller.max_frame)
        except OverLimit as error:
            await self._flow.post(jsonrpc.failure(None, error))
            return
        share = size // len(members)
        for count, member in enumerate(members, 1):
            await self._start_or_refuse(member, share, batch)
            # They also take their places in line before the next frame.
            if count % _MEMBERS_PER_TURN == 0 or count == len(members):
                await anyio.lowlevel.checkpoint()

    def _excess(self, size: int) -> OverLimit | None:
        limits = self._limits
        if len(self._caller.in_flight) >= limits.max_calls_in_flight:
            limit = f"{limits.max_calls_in_flight} calls in flight (server.max_calls_in_flight)"
        elif self._bytes_in_flight and self._bytes_in_flight + size > limits.max_bytes_in_flight:
            limit = f"{limits.max_bytes_in_flight} bytes in flight (server.max_bytes_in_flight)"
        else:
            return None
        return OverLimit(f"A socket may have {limit}. Wait for a response, or cancel a call.")

    async def _start_or_refuse(
        self, member: Request | Refusal, size: int, batch: Batch | None
    ) -> None:
        if isinstance(member, Refusal):
            await self._post(member.id, jsonrpc.failure(member.id, member.error), batch)
            return
        if excess := self._excess(size):
            if member.method == _CANCEL:  # the way out from under a limit is always open
                await self._run(self._admit(member, size), batch, blocks_reading=True)
                return
            # Calls that only wait to start are no reason to refuse this one.
            await self._flow.let_queue_advance(lambda: self._excess(size))
            excess = self._excess(size)
        if not excess:
            self._tasks.start_soon(self._run, self._admit(member, size), batch, name="call")
            if batch is None:
                await anyio.lowlevel.checkpoint()  # it takes its place before the next frame
        elif member.id is not UNSET:
            await self._post(member.id, jsonrpc.failure(member.id, excess), batch)

    def _admit(self, request: Request, size: int, scope: ReentrantScope | None = None) -> Call:
        max_frame = self._caller.max_frame
        call = Call(
            request, size, self._flow, self._connection, max_frame, scope or ReentrantScope()
        )
        self._caller.in_flight.add(call)
        self._bytes_in_flight += size
        return call

    async def _run(self, call: Call, batch: Batch | None, blocks_reading: bool = False) -> None:
        caller, flow = self._caller, self._flow
        live, state = caller.live, caller.state
        current_session_id.set(live.session.id)
        began = time.monotonic()
        at_once = not state.audit and flow.try_start(call, began)
        try:
            response = await call.perform(caller.dispatch if at_once else self._dispatch_in_turn)
        finally:
            flow.release(call)
            live.forget(call)
            seconds = live.last_active - began
            state.metrics.count_call(call.method if call.known else "unknown", call.code, seconds)
            if state.audit and call.audited:
                state.audit.ended(call, seconds)
        if call.answered and batch:
            response = self._gather(call.id, response, batch)
        if call.answered and response:
            await (flow.post(response) if blocks_reading else flow.send(response))
        caller.in_flight.remove(call)
        self._bytes_in_flight -= call.size

    async def _dispatch_in_turn(self, call: Call) -> object:
        """Start a call after those that came before it, once there is room and it is on record."""
        caller = self._caller
        async with nullcontext() if call.method == _CANCEL else self._flow.turn_to_start(call):
            current_session_id.set(caller.live.session.id)  # it may have been reset meanwhile
            if caller.state.audit:
                await caller.record(call, caller.state.audit)
        await anyio.lowlevel.checkpoint_if_cancelled()
        return await caller.dispatch(call)

    async def _post(self, id: Id, response: bytes, batch: Batch | None) -> None:
        """Answer from the task that reads, which must not wait for a slow client."""
        if frame := self._gather(id, response, batch) if batch else response:
            await self._flow.post(frame)

    def _gather(self, id: Id, response: bytes, batch: Batch) -> bytes:
        """Add a response to its batch. Return the batch's frame, which is empty until the last."""
        self._flow.batched_bytes -= batch.size
        frame = batch.add(id, response)
        self._flow.batched_bytes += batch.size
        return frame or b""
