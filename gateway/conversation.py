"""One client's dealings with a session: frames come in, calls run, and frames go out."""

import itertools
import time

import anyio
from anyio.abc import TaskGroup
from msgspec import UNSET
from websockets import CloseCode

from gateway import jsonrpc
from gateway.batch import Batch
from gateway.call import Call
from gateway.caller import Caller
from gateway.eager import ReentrantScope, waited_for
from gateway.jsonrpc import Refusal
from gateway.websocket import Line
from sandbox.context import Connection, current_session_id
from schemas.errors import OverLimit
from schemas.rpc import Id, Request

#: How many frames that never had to wait are served before other sessions get a turn.
_FAIR_SHARE = 64


class Conversation:
    """The owner's conversation ends the session when it ends. A guest's ends only its own calls."""

    _tasks: TaskGroup

    def __init__(self, caller: Caller, line: Line) -> None:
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
        with ReentrantScope() as scope:
            for served in itertools.count(1):
                frame = await self._line.receive_frame()
                if frame is None:
                    self._tasks.cancel_scope.cancel()
                    return
                parsed, size = self._parse(frame), len(frame)
                if isinstance(parsed, Request) and not self._excess(size):
                    work = self._run(self._admit(parsed, size, scope), None)
                    if await waited_for(work, self._start_reading):
                        return
                elif isinstance(parsed, list):
                    await self._start_batch(parsed, size)
                else:
                    await self._refuse(parsed, size, None)
                if served % _FAIR_SHARE == 0:
                    await anyio.lowlevel.checkpoint()

    def _parse(self, frame: bytes) -> Request | Refusal | list[Request | Refusal]:
        limits = self._limits
        if len(frame) <= limits.max_frame_bytes:
            return jsonrpc.parse(frame, limits.max_batch_size)
        error = OverLimit(
            f"A frame may be {limits.max_frame_bytes} bytes (server.max_frame_bytes), and this "
            f"one is {len(frame)}. Send files in pieces, with file:upload."
        )
        return Refusal(jsonrpc.peek_id(frame), error)

    async def _start_batch(self, members: list[Request | Refusal], size: int) -> None:
        try:
            batch = Batch([m.id for m in members if m.id is not UNSET], self._caller.max_frame)
        except OverLimit as error:
            await self._answer(None, jsonrpc.failure(None, error), None)
            return
        share = size // len(members)
        for member in members:
            if isinstance(member, Request) and not self._excess(share):
                self._tasks.start_soon(self._run, self._admit(member, share), batch, name="call")
            else:
                await self._refuse(member, share, batch)
        await anyio.lowlevel.checkpoint()  # they take their places in line before the next frame

    def _excess(self, size: int) -> OverLimit | None:
        limits = self._limits
        if len(self._caller.in_flight) >= limits.max_calls_in_flight:
            limit = f"{limits.max_calls_in_flight} calls in flight (server.max_calls_in_flight)"
        elif self._bytes_in_flight and self._bytes_in_flight + size > limits.max_bytes_in_flight:
            limit = f"{limits.max_bytes_in_flight} bytes in flight (server.max_bytes_in_flight)"
        else:
            return None
        return OverLimit(f"A socket may have {limit}. Wait for a response, or cancel a call.")

    async def _refuse(self, member: Request | Refusal, size: int, batch: Batch | None) -> None:
        """Answer at once. Reading pauses meanwhile, so refusals can't pile up."""
        if isinstance(member, Refusal):
            await self._answer(member.id, jsonrpc.failure(member.id, member.error), batch)
        elif member.method == "call:cancel":  # the way out from under a limit is always open
            await self._run(self._admit(member, size), batch)
        elif member.id is not UNSET and (excess := self._excess(size)):
            await self._answer(member.id, jsonrpc.failure(member.id, excess), batch)

    def _admit(self, request: Request, size: int, scope: ReentrantScope | None = None) -> Call:
        call = Call(
            request,
            size,
            self._line,
            self._connection,
            self._caller.max_frame,
            scope or ReentrantScope(),
        )
        self._caller.in_flight.add(call)
        self._bytes_in_flight += size
        return call

    async def _run(self, call: Call, batch: Batch | None) -> None:
        live, state = self._caller.live, self._caller.state
        current_session_id.set(live.session.id)
        live.calls.add(call)
        began = time.monotonic()
        try:
            response = await call.perform(self._caller.dispatch)
        finally:
            live.forget(call)
            seconds = live.last_active - began
            state.metrics.count_call(call.method if call.known else "unknown", call.code, seconds)
            if state.audit and call.audited:
                state.audit.ended(call, seconds)
        if call.answered:
            await self._answer(call.id, response, batch)
        self._caller.in_flight.remove(call)
        self._bytes_in_flight -= call.size

    async def _answer(self, id: Id, response: bytes, batch: Batch | None) -> None:
        if frame := batch.add(id, response) if batch else response:
            await self._line.send_frame(frame)
