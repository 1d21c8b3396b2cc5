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
from schemas.errors import RpcError
from schemas.rpc import Request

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
        if _is_shown(call, tool):
            params = call.params
            if secret := self._secret_input(call, tool):
                params = {} if secret is True else hide_secrets(tool, params)
            request = Request("2.0", call.method, params, call.id if call.answered else UNSET)
            self._copy("request", call, tool, jsonrpc.encode(request))

    def event_sent(self, call: Call, tool: Tool, frame: bytes) -> None:
        if _is_shown(call, tool) and self._secret_input(call, tool) is not True:
            self._copy("event", call, tool, frame)

    def call_ended(self, call: Call) -> None:
        if (tool := call.tool) and _is_shown(call, tool):
            frame, secret = call.response, self._secret_input(call, tool)
            # An error may quote what was hidden, and so may the result of typing or pasting it.
            if secret and call.code:
                error = RpcError("The call failed.")
                error.code = call.code
                frame = jsonrpc.failure(call.id, error)
            elif secret is True:
                frame = jsonrpc.success(call.id, {})
            self._copy("response", call, tool, frame)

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

    def _secret_input(self, call: Call, tool: Tool) -> bool | tuple[str, ...]:
        """What to hide of another guest's call: a person often takes over to enter a password."""
        is_guests = not call.caller.is_owner and call.caller is not self._viewer
        return is_guests and tool.traits["secret_input"]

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
