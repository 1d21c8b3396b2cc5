"""One request, from its arrival to its response."""

import itertools
import logging
from collections.abc import Awaitable, Callable

import anyio
from msgspec import UNSET

from gateway import jsonrpc
from gateway.logs import redact
from sandbox.context import current_call
from schemas.errors import Cancelled, InternalError, OverLimit, RpcError, TimedOut
from schemas.rpc import Request

logger = logging.getLogger(__name__)

Send = Callable[[bytes], Awaitable[None]]

_arrivals = itertools.count()


class Call:
    """It is also the `emit` that the tool is given."""

    def __init__(self, request: Request, send: Send, max_frame: int) -> None:
        self.id = None if request.id is UNSET else request.id
        self.method = request.method
        self.number = next(_arrivals)
        self.max_frame = max_frame
        #: False for a notification, which gets neither events nor a response.
        self.answered = self._open = request.id is not UNSET
        self._send = send
        self._scope = anyio.CancelScope()
        self._emitted = False

    def cancel(self) -> None:
        self._scope.cancel()

    async def perform(self, work: Callable[[], Awaitable[object]]) -> bytes:
        """Return the response, whatever happens short of the whole session's cancellation."""
        current_call.set(self)
        try:
            with self._scope:
                if not self._scope.cancel_called:
                    response = jsonrpc.success(self.id, await work())
                    if len(response) >= self.max_frame:
                        raise self._too_large("result", len(response))
                    logger.debug("%s succeeded", self.method)
                    return response
            raise Cancelled("The call was cancelled.")
        except (Exception, SystemExit) as error:
            return self._failure(error)
        finally:
            self._open = False

    async def __call__(self, type: str, data: object) -> None:
        if self._emitted:
            # Sending to a quick client never waits, so an endless producer must be made to yield.
            await anyio.lowlevel.checkpoint()
        self._emitted = True
        if not self._open:
            return
        frame = jsonrpc.stream_event(self.id, type, data)
        if len(frame) < self.max_frame:
            await self._send(frame)
        elif isinstance(data, str) and type in ("stdout", "stderr"):
            await self(type, data[: len(data) // 2])
            await self(type, data[len(data) // 2 :])
        else:
            raise self._too_large(f"{type} event", len(frame))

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
            logger.info("%.64s failed with %d: %.300s", self.method, cause.code, cause)
        else:
            logger.error("%.64s raised", self.method, exc_info=error)
            cause = (
                TimedOut(f"{self.method} ran out of time.")
                if isinstance(cause, TimeoutError)
                else InternalError(f"{self.method} hit a bug. The gateway's log has the details.")
            )
        return jsonrpc.failure(self.id, cause, redact(str(cause)))
