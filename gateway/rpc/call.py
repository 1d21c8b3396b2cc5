"""One request, from its arrival to its response."""

import itertools
import logging
from collections.abc import Awaitable, Callable, Collection

import anyio
from msgspec import UNSET
from msgspec.structs import replace

from gateway.rpc import jsonrpc
from gateway.rpc.flow_control import FlowControl
from gateway.rpc.inline import ReentrantScope
from gateway.sessions.watchers import Watcher
from gateway.telemetry.redaction import redact
from sandbox.concurrency.background import is_failure
from sandbox.context import Connection, current_call
from schemas.errors import Cancelled, InternalError, OverLimit, RpcError, TimedOut
from schemas.rpc import ErrorBody, Failure, Request

logger = logging.getLogger(__name__)

_arrivals = itertools.count(1)
#: A frame no larger than an error is never refused for lack of room.
_SMALL_FRAME = 1024


class Call:
    """It is also the `emit` that the tool is given."""

    #: Whether `method` has been found, and is now the tool's own name rather than an alias.
    known = False
    audited = False
    #: The error code that it ended with, or 0.
    code = Cancelled.code
    _watchers: Collection[Watcher] | None = None
    _is_private = _emitted = False

    def __init__(
        self,
        request: Request,
        size: int,
        flow: FlowControl,
        connection: Connection,
        max_frame: int,
        scope: ReentrantScope,
    ) -> None:
        self.request = request
        self.size = size
        self.id = None if request.id is UNSET else request.id
        self.method = request.method
        self.number = next(_arrivals)
        self.max_frame = max_frame
        #: False for a notification, which gets neither events nor a response.
        self.answered = request.id is not UNSET
        self.running = True
        self.flow = flow
        self.line = flow.line
        self.connection = connection
        self._scope = scope

    def cancel(self) -> None:
        if self.running:  # or the scope may be the next call's by now
            self._scope.cancel()

    def show_to(self, watchers: Collection[Watcher], *, private: bool) -> None:
        """Copy the request, and all that follows, to whoever is in this collection at the time.

        The params of a private call, and its error's message, which may quote them, are shown only
        on the socket that sent them.
        """
        self._watchers, self._is_private = watchers, private
        for watcher in watchers:
            self.introduce(watcher)

    def introduce(self, watcher: Watcher) -> None:
        if self._watchers is not None:
            request = replace(self.request, params={}) if self._hides(watcher) else self.request
            watcher.show("request", self.number, self.method, jsonrpc.encode(request), self.line)

    async def perform(self, work: Callable[["Call"], Awaitable[object]]) -> bytes:
        """Return the response, whatever happens short of the whole conversation's end."""
        current_call.set(self)
        response = None
        try:
            with self._scope:
                if not self._scope.cancel_called:
                    response = self._success(await work(self))
            response = response or self._failure(Cancelled("The call was cancelled."))
        except BaseException as error:
            if not is_failure(error):
                raise
            response = self._failure(error)
        finally:
            self.running = False
            del self.request  # tasks that the call started hold on to it, through their context
        if self._watchers:
            self._show("response", response)
        return response

    async def wait_for_room(self) -> None:
        await self.flow.wait_for_room()

    async def __call__(self, type: str, data: object) -> None:
        if self._emitted:
            # Sending to a quick client never waits, so an endless producer must be made to yield.
            await anyio.lowlevel.checkpoint()
        self._emitted = True
        if not self.running:
            return
        frame = jsonrpc.stream_event(self.id, type, data)
        if len(frame) < self.max_frame:
            if self._watchers:
                self._show("event", frame)
            if self.answered:
                self._check_room(frame)
                await self.flow.send(frame)
        elif isinstance(data, str) and type in ("stdout", "stderr"):
            await self(type, data[: len(data) // 2])
            await self(type, data[len(data) // 2 :])
        else:
            raise self._too_large(f"{type} event", len(frame))

    def _show(self, kind: str, frame: bytes) -> None:
        for watcher in self._watchers or ():
            shown = frame
            if kind == "response" and self.code and self._hides(watcher):
                shown = jsonrpc.encode(Failure(self.id, ErrorBody(self.code, "The call failed.")))
            watcher.show(kind, self.number, self.method, shown, self.line)

    def _hides(self, watcher: Watcher) -> bool:
        return self._is_private and watcher.line is not self.line

    def _success(self, result: object) -> bytes:
        response = jsonrpc.success(self.id, result)
        if len(response) > _SMALL_FRAME:
            if len(response) >= self.max_frame:
                raise self._too_large("result", len(response))
            self._check_room(response)
        self.code = 0
        logger.debug("%s succeeded", self.method)
        return response

    def _check_room(self, frame: bytes) -> None:
        if len(frame) > _SMALL_FRAME and self.answered and self.flow.is_full:
            raise OverLimit(
                f"The call ran, but {self.flow.max_unsent_bytes} bytes already wait for this "
                "socket (server.max_unsent_bytes). Read sooner, or run fewer calls at once."
            )

    def _too_large(self, what: str, size: int) -> OverLimit:
        return OverLimit(
            f"The {what} takes {size} bytes, and a frame must stay under {self.max_frame}. "
            "Ask for less, or connect with ?max_frame=BYTES."
        )

    def _failure(self, error: BaseException) -> bytes:
        cause = error
        while isinstance(cause, BaseExceptionGroup):  # a task group wraps what its tasks raise
            cause = cause.exceptions[0]
        if isinstance(cause, RpcError):
            # Not the message, which may quote what the caller sent.
            logger.info("%s failed with %d", self.method if self.known else "A call", cause.code)
        else:
            logger.error("%s raised", self.method, exc_info=error)
            cause = (
                TimedOut(f"{self.method} ran out of time.")
                if isinstance(cause, TimeoutError)
                else InternalError(f"{self.method} hit a bug. The gateway's log has the details.")
            )
        self.code = cause.code
        return jsonrpc.failure(self.id, cause, redact(str(cause)))
