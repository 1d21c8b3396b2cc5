"""JSON-RPC over one connection: frames come in, calls run, and responses go out."""

import math
from collections.abc import Awaitable, Callable
from itertools import islice

import anyio
from anyio.abc import TaskGroup
from msgspec import UNSET
from websockets import CloseCode

from gateway.rpc import jsonrpc
from gateway.rpc.call import Call, Caller
from gateway.rpc.flow_control import FlowControl
from gateway.rpc.inline import InlineRunner
from gateway.rpc.jsonrpc import Batch, Refusal
from gateway.rpc.observer import CallObserver
from gateway.telemetry.audit import AuditLog
from gateway.transport.websocket import FrameTransport
from sandbox.context import Connection, current_session_id
from schemas.errors import OverLimit
from schemas.rpc import Request

#: How much of the queue goes to the audit log in one write.
_RECORDED_CALLS, _RECORDED_BYTES = 256, 1024 * 1024


class RpcConnection(Connection):
    """Serves one client. The owner's ends the session when it ends; a guest's, only its calls.

    A call starts straight from the socket if it can, and otherwise from flow control's queue.
    """

    _tasks: TaskGroup

    def __init__(self, caller: Caller, transport: FrameTransport) -> None:
        super().__init__()
        state = caller.state
        self.caller = caller
        self.flow = FlowControl(transport, state.config, caller.max_frame)
        #: The close code and reason for the socket.
        self.goodbye: tuple[int, str] = (CloseCode.NORMAL_CLOSURE, "")
        self._transport = transport
        self._audit = state.audit
        self.observers: list[CallObserver] = [state.metrics, state.histories.of(caller.live)]
        if state.audit:
            self.observers.append(state.audit)
        self._is_serving_queue = False

    async def run(self) -> None:
        """Serve until the client leaves or is hung up on. Then cancel its calls and clean up."""
        live = self.caller.live
        current_session_id.set(live.session.id)
        async with anyio.create_task_group() as self._tasks:
            live.participants[self._hang_up] = self.caller.grant
            try:
                self._run_calls(self._next_from_socket)
                await anyio.sleep_forever()
            finally:
                for call in list(self.flow.queue):
                    call.cancel()
                for callback in list(self.on_close):
                    callback()
                del live.participants[self._hang_up]
                if self.caller.is_owner:
                    await live.end()

    def _hang_up(self, code: int, reason: str) -> None:
        self.goodbye = (code, reason)
        self._tasks.cancel_scope.cancel()

    def _run_calls(self, fetch: Callable[[], Awaitable[Call | None]]) -> None:
        InlineRunner(self._tasks, fetch, Call.run, self._respond, self.flow.call_waits).start()

    async def _next_from_socket(self) -> Call | None:
        """Read a frame, and return its call if that can start at once."""
        if self.flow.calls:
            await self.flow.wait_to_read()
        frame = await self._transport.receive_frame()
        if frame is None:
            self._tasks.cancel_scope.cancel()
            await anyio.lowlevel.checkpoint()
            return None
        parsed, size = jsonrpc.parse(frame, self.caller.state.config)
        if isinstance(parsed, list):
            self._enqueue_batch(parsed, size)
            return None
        call = Call(parsed, size, self, None, frame)
        if call.is_urgent or (not self._audit and self.flow.may_start(call)):
            return call
        self._enqueue(call)
        return None

    def _enqueue_batch(self, members: list[Request | Refusal], size: int) -> None:
        try:
            batch = Batch([m.id for m in members if m.id is not UNSET], self.caller.max_frame)
        except OverLimit as error:
            self._enqueue(Call(Refusal(None, error), 0, self))
            return
        for member in members:
            self._enqueue(Call(member, size // len(members), self, batch))

    def _enqueue(self, call: Call) -> None:
        self.flow.enqueue(call)
        if not self._is_serving_queue:  # most connections never need this task
            self._is_serving_queue = True
            self._run_calls(self._next_from_queue)

    async def _next_from_queue(self) -> Call | None:
        call = await self.flow.wait_for_next()
        if self._audit and not (call.begun or call.ended or call.is_urgent):
            await self._record_queued(self._audit)
            return None
        self.flow.dequeue(call)
        return call

    async def _record_queued(self, audit: AuditLog) -> None:
        """Put the first calls of the queue in the audit log with one write, before any runs."""
        calls, size = [], 0
        for call in list(islice(self.flow.queue, _RECORDED_CALLS)):
            if not call.begun and not call.ended:
                call.begin()
                calls.append(call)
                size += call.size
            # Such a method may replace the session, which the later calls' lines must name.
            changes_session = call.is_method and call.tool and not call.tool.traits["read_only"]
            if changes_session or size > _RECORDED_BYTES:
                break
        await audit.record_or_refuse(calls)

    async def _respond(self, call: Call) -> None:
        flow, batch = self.flow, call.batch
        if call in flow.running:
            flow.call_ended(call)
        frame, call.response, call.batch = call.response, b"", None
        if batch and call.answered:
            flow.bytes_in_flight -= batch.size
            frame = batch.add(call.id, frame)
            flow.bytes_in_flight += batch.size
        # With no other call counted, nothing is unsent that this frame could overtake.
        if frame and call.answered and (flow.calls or not self._transport.send_now(frame)):
            try:
                await flow.send(frame)
            except OverLimit as error:
                # Only the error is kept for a client that has stopped reading.
                frame = batch.failure(error) if batch else jsonrpc.failure(call.id, error)
            else:
                frame = b""
            if frame:  # outside the handler, whose traceback holds the dropped frame
                await flow.send(frame, math.inf)
        if call in flow.calls:
            flow.call_answered(call)
