"""Each session's recent calls, within its own limits and within one budget for all sessions."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING

from msgspec import UNSET

from gateway.history.record import Record, abridge, abridge_frame, plain_request
from gateway.history.recorder import Recorder, Recording
from gateway.history.recordings import recordings_directory
from gateway.history.watchers import Kind, Step, Watcher
from gateway.rpc import jsonrpc
from gateway.rpc.call import MAX_KEPT_REQUEST, Call
from gateway.rpc.observer import CallObserver, hide_secrets
from sandbox.config import ConfigFile
from sandbox.server.core.tool import Tool
from schemas.config import MIB
from schemas.errors import RpcError
from schemas.rpc import Params, Request

if TYPE_CHECKING:
    from gateway.sessions.live import LiveSession

#: A larger response is abridged.
MAX_RESPONSE_BYTES = 4 * MIB
#: What is kept of each call's latest events.
MAX_EVENT_BYTES = MIB // 2
#: About the memory of a record and of an event, beside their frames' text.
_RECORD_COST, _EVENT_COST = 1024, 192
_MAX_METHOD_CHARS = 100
#: The gateway's methods that are kept, as later calls would make no sense without them.
_KEPT_METHODS = frozenset({"session:checkpoint", "session:restore", "session:network"})


class Histories:
    """The histories of all live sessions. When together they are too large, the largest shrink."""

    def __init__(self, file: ConfigFile) -> None:
        self.config = file.config.history
        self.recorder = Recorder(file) if self.config.record else None
        #: The folder of recordings, which may hold earlier ones even if none are made now.
        self.recordings = recordings_directory(file)
        #: The bytes that they may still grow by.
        self.room = self.config.total_mb * MIB
        self._histories: dict[LiveSession, History] = {}

    def recording(self) -> AbstractAsyncContextManager[None]:
        """Write recordings, if any are made, for as long as the block lasts."""
        return self.recorder.writing() if self.recorder else nullcontext()

    def of(self, live: "LiveSession") -> "History":
        if (history := self._histories.get(live)) is None:
            history = History(live, self)
            if not live.ending:  # a guest may arrive just after the session's end
                self._histories[live] = history
        history.follow_reset()
        return history

    def remove(self, live: "LiveSession") -> None:
        if history := self._histories.pop(live, None):
            history.clear()

    def shrink_largest(self) -> None:
        """Cut the largest to one size. None is cut below an equal share, whatever others do."""
        histories = sorted(self._histories.values(), key=attrgetter("size"))
        left = self.config.total_mb * MIB * 31 // 32  # a little more, so that this is seldom needed
        for done, history in enumerate(histories):
            history.trim(left // (len(histories) - done))
            left -= history.size


class History(CallObserver):
    """One session's tool calls. It also passes them to the session's watchers and its recording.

    Most of the gateway's own methods are left out, as their results hold keys. So are guests' live
    views, and all that a read-only view sends: it must not be able to push the session's calls out.
    """

    def __init__(self, live: "LiveSession", histories: Histories) -> None:
        #: The calls that are running.
        self.running: dict[Call, Record] = {}
        self.watchers: set[Watcher] = set()
        #: How many requests, events and responses there have been.
        self.cursor = 0
        self.size = 0
        #: The time since 1970 at which the monotonic clock read 0.
        self.epoch = time.time() - time.monotonic()
        self._live, self._histories, self._config = live, histories, histories.config
        self._max_size = self._config.session_mb * MIB
        self._session_id, self._began_at = live.session.id, live.opened_at
        self._calls = 0
        #: `_calls` and `cursor` at the last reset.
        self._calls_before = self._cursor_before = 0
        #: The owner's ended calls and the guests', so that a person's typing doesn't count
        #: against the agent's `max_calls`.
        self._ended: tuple[deque[Record], deque[Record]] = (deque(), deque())
        self._recording: Recording | None = None

    # Reading

    def records(self) -> list[Record]:
        """The calls that are kept, running or not, in the order in which they started."""
        running = (r for r in self.running.values() if r.number > self._calls_before)
        return sorted([*self._ended[0], *self._ended[1], *running], key=attrgetter("number"))

    @property
    def calls_made(self) -> int:
        return self._calls - self._calls_before

    def replay(self, watcher: Watcher, after: int | None, ended_after: int) -> None:
        """Give a new watcher what is kept of all since the cursor `after`, or the running calls.

        Calls that had ended by the cursor `ended_after` are not for it.
        """
        records = [r for r in self.records() if r.is_since(ended_after)]
        if after is None:
            steps = [next(_steps(record)) for record in records if not record.response]
        else:
            steps = [step for record in records for step in _steps(record) if step[0] > after]
            steps.sort(key=itemgetter(0))
            start = max(after, ended_after, self._cursor_before)
            watcher.note_missed(self.cursor - start - sum(step[0] > start for step in steps))
        watcher.first_call = self._calls_before + 1
        watcher.start_with(steps)

    # Following calls

    def call_started(self, call: Call, tool: Tool | None) -> None:
        caller = call.caller
        if call.is_method and call.method not in _KEPT_METHODS:
            return
        if not caller.is_owner and (caller.grant.views or (tool and tool.is_live_view)):
            return
        if self._live.session.id is not self._session_id:
            self.follow_reset()
        self._calls += 1
        self.cursor += 1
        method = tool.name if tool else call.method[:_MAX_METHOD_CHARS]
        record = self.running[call] = Record(
            self._calls, method, caller.guest, call.began_at, call.frame, self.cursor, _RECORD_COST
        )
        if not tool or not call.frame or tool.traits["secret_input"]:
            _prepare_request(record, call, tool, keep_secrets=self._config.keep_secret_input)
        if self.watchers:
            kept = plain_request(record.request)
            is_changed = tool and (record.hides_input or record.abridged)
            whole = _request(call, call.params) if is_changed else kept
            self._publish("request", record, kept, whole)

    def event_sent(self, call: Call, tool: Tool, frame: bytes) -> None:
        if (record := self.running.get(call)) is None:
            return
        is_kept = not record.hides_output and not tool.is_live_view
        if is_kept:
            self.cursor += 1
            if record.events is None:
                record.events = deque()
            record.events.append((self.cursor, frame))
            record.event_bytes += len(frame) + _EVENT_COST
            self._grow(len(frame) + _EVENT_COST - _drop_events(record, MAX_EVENT_BYTES))
        if self.watchers:
            self._publish("event", record, frame if is_kept else None, frame)

    def call_ended(self, call: Call) -> None:
        if (record := self.running.pop(call, None)) is None:
            if call.is_method:
                self.follow_reset()
                return
            if call.tool:
                return
            self.call_started(call, None)  # there is no such tool
            if (record := self.running.pop(call, None)) is None:
                return
        self.cursor += 1
        response = _masked_response(call, record) if record.hides_input else call.response
        record.response, record.response_cursor = response, self.cursor
        record.ended_at = call.ended_at
        if self.watchers:
            self._publish("response", record, response, call.response)
        if record.number <= self._calls_before:  # a reset cut it off
            self._grow(-record.event_bytes)
            return
        if len(response) > MAX_RESPONSE_BYTES:
            record.response, record.abridged = abridge_frame(response), True
        growth = record.size = _RECORD_COST + len(record.request) + len(record.response)
        if self._histories.recorder:
            self._record(record, self._histories.recorder)
        ended = self._ended[record.guest > 0]
        ended.append(record)
        if len(ended) > self._config.max_calls:
            oldest = ended.popleft()
            growth -= oldest.size + oldest.event_bytes
        if growth:
            self._grow(growth)

    def call_refused(self, call: Call) -> None:
        if (tool := call.caller.methods.get(call.method)) is None:
            with suppress(RpcError):
                tool = call.caller.state.runtime.registry.find(call.method).tool
        elif call.method not in _KEPT_METHODS:
            return
        self.call_started(call, tool)
        if call in self.running:
            self.call_ended(call)

    def _publish(self, kind: Kind, record: Record, kept: bytes | None, whole: bytes) -> None:
        """What the owner types is shown as it happens. A guest's is shown only to that guest."""
        for watcher in self.watchers:
            frame = whole if record.guest in (0, watcher.guest) else kept
            if frame and record.number >= watcher.first_call:
                watcher.add((self.cursor, kind, record, frame))

    def _record(self, record: Record, recorder: Recorder) -> None:
        if self._recording is None:
            self._recording = recorder.begin(
                self._session_id, self._live, self.epoch, self._began_at
            )
        recorder.add(self._recording, record)

    # Forgetting

    def follow_reset(self) -> None:
        """Start over if the session has been reset: whoever sees the new one sees nothing older."""
        if self._live.session.id != self._session_id:
            self.clear(is_reset=True)
            self._session_id, self._began_at = self._live.session.id, time.monotonic()

    def clear(self, *, is_reset: bool = False) -> None:
        """Forget every call, and end the recording."""
        if recorder := self._histories.recorder:
            for record in self.records():
                if not record.response:
                    self._record(record, recorder)
            if self._recording:
                recorder.finish(self._recording, is_reset=is_reset)
        self._recording = None
        self._calls_before, self._cursor_before = self._calls, self.cursor
        self.trim(0)

    def trim(self, size: int) -> None:
        """Drop the oldest calls, and then running ones' events, until `size` bytes are left."""
        before, (owners, guests) = self.size, self._ended
        while self.size > size and (owners or guests):
            is_guests = not owners or (guests and guests[0].ended_at < owners[0].ended_at)
            oldest = (guests if is_guests else owners).popleft()
            self.size -= oldest.size + oldest.event_bytes
        if self.size > size:
            for record in self.running.values():
                self.size -= _drop_events(record, size // 2 // len(self.running))
        self._histories.room += before - self.size

    def _grow(self, size: int) -> None:
        self.size += size
        self._histories.room -= size
        if self.size > self._max_size:
            self.trim(self._max_size)
        if self._histories.room < 0:
            self._histories.shrink_largest()


def _steps(record: Record) -> Iterator[Step]:
    yield record.request_cursor, "request", record, plain_request(record.request)
    for cursor, frame in record.events or ():
        yield cursor, "event", record, frame
    if record.response:
        yield record.response_cursor, "response", record, record.response


def _drop_events(record: Record, size: int) -> int:
    """Drop a call's oldest events until `size` bytes are left, and return the bytes freed."""
    before = record.event_bytes
    while record.events and record.event_bytes > size:
        record.event_bytes -= len(record.events.popleft()[1]) + _EVENT_COST
        record.omitted_events += 1
    return before - record.event_bytes


def _prepare_request(record: Record, call: Call, tool: Tool | None, *, keep_secrets: bool) -> None:
    """Give a record a request of its own, if the caller's frame is missing or holds a secret."""
    params = call.params
    if not tool:
        params = hide_secrets(None, params)
    elif (secret := tool.traits["secret_input"]) and (record.guest or not keep_secrets):
        record.hides_output = secret is True
        shown = {} if record.hides_output and record.guest else hide_secrets(tool, params)
        record.hides_input = record.hides_output or shown != params
        params = shown
    if record.hides_input or not tool or not call.frame:
        if call.size > MAX_KEPT_REQUEST:
            params, record.abridged = abridge(params), True
        record.request = _request(call, params)


def _request(call: Call, params: Params) -> bytes:
    method, id = call.method[:_MAX_METHOD_CHARS], call.id if call.answered else UNSET
    try:
        return jsonrpc.encode(Request("2.0", method, params, id))
    except RecursionError:
        return jsonrpc.encode(Request("2.0", method, abridge(params), id))


def _masked_response(call: Call, record: Record) -> bytes:
    """An error may quote what was hidden, and so may the result of typing or pasting it."""
    if call.code and call.permitted:
        error = RpcError("The call failed.")
        error.code = call.code
        return jsonrpc.failure(call.id, error)
    if record.hides_output and not call.code:
        return jsonrpc.success(call.id, {})
    return call.response
