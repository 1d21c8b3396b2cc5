"""Copies of a session's traffic, for sockets that follow it. A watcher never holds it up."""

from collections import deque

from msgspec import UNSET, Raw

from gateway.rpc import jsonrpc
from gateway.rpc.call import Call, Caller
from gateway.rpc.observer import CallObserver, hide_secrets
from gateway.transport.handshake import DEFAULT_MAX_FRAME
from sandbox.concurrency.notifier import Notifier
from sandbox.context import Emit
from sandbox.server.core.tool import Tool
from schemas.rpc import ErrorBody, Failure, Params, Request

#: What may wait for a slow watcher. Later frames are dropped, and it is told how many.
BACKLOG_BYTES = 4 * 1024 * 1024
_LARGEST_COPY = DEFAULT_MAX_FRAME - 8192  # leaves room for the event around it
_FRAME_COST = 256


class Watcher(CallObserver):
    """One `session:watch` call: the copies that wait for it, and what it may see."""

    def __init__(self, viewer: Caller) -> None:
        self._viewer = viewer
        self._backlog: deque[tuple[str, dict[str, object], int]] = deque()
        self._backlog_bytes = 0
        self._missed = 0
        self._change = Notifier()

    def call_started(self, call: Call, tool: Tool) -> None:
        params = self._visible_params(call, tool)
        request = Request("2.0", call.method, params, call.id if call.answered else UNSET)
        if _is_shown(call, tool):
            self._copy("request", call, tool, jsonrpc.encode(request))

    def event_sent(self, call: Call, tool: Tool, frame: bytes) -> None:
        if _is_shown(call, tool):
            self._copy("event", call, tool, frame)

    def call_ended(self, call: Call) -> None:
        if call.tool and _is_shown(call, call.tool):
            frame = call.response
            if call.code and self._visible_params(call, call.tool) is not call.params:
                # The message may quote what was hidden.
                frame = jsonrpc.encode(Failure(call.id, ErrorBody(call.code, "The call failed.")))
            self._copy("response", call, call.tool, frame)

    async def relay(self, emit: Emit) -> None:
        """Send what is shown, until cancelled."""
        while True:
            if not self._backlog:
                self._report_gap()
            while not self._backlog:
                await self._change.wait()
            kind, data, size = self._backlog.popleft()
            self._backlog_bytes -= size
            await emit(kind, data)

    def _visible_params(self, call: Call, tool: Tool) -> Params:
        """Hide another guest's secret input: a person often takes over to enter a password."""
        if call.caller.is_owner or call.caller is self._viewer:
            return call.params
        return {} if tool.traits["secret_input"] is True else hide_secrets(tool, call.params)

    def _copy(self, kind: str, call: Call, tool: Tool, frame: bytes) -> None:
        if self._backlog_bytes >= BACKLOG_BYTES:
            self._missed += 1
            return
        self._report_gap()
        copy = {"call": call.number, "method": tool.name, "own": call.caller is self._viewer}
        if len(frame) > _LARGEST_COPY:
            self._add(kind, copy | {"omitted": len(frame)}, 0)
        else:
            self._add(kind, copy | {"frame": Raw(frame)}, len(frame))

    def _report_gap(self) -> None:
        if self._missed:
            self._add("gap", {"missed": self._missed}, 0)
            self._missed = 0

    def _add(self, kind: str, data: dict[str, object], size: int) -> None:
        self._backlog.append((kind, data, size + _FRAME_COST))
        self._backlog_bytes += size + _FRAME_COST
        self._change.notify()


def _is_shown(call: Call, tool: Tool) -> bool:
    """Leave out the gateway's own methods, whose results hold keys, and guests' live views."""
    is_guests_view = tool.is_live_view and not call.caller.is_owner
    return call.permitted and not call.is_method and not is_guests_view
