"""The engine's main loop: requests come in on a socket that is its standard input."""

import logging
import os
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
import msgspec
from anyio.abc import TaskGroup, UNIXSocketStream

from schemas.errors import InternalError, RpcError, ToolError, Unavailable

from .. import protocol
from ..protocol import STREAM_ENDED, Call, Reply, TempFile, Wire
from .storage import lance_errors

if TYPE_CHECKING:
    from .service import Service

log = logging.getLogger("towline.rag")


class Server:
    """Answers the gateway's requests, each in a task of its own."""

    _service: "Service"

    def __init__(self, wire: Wire[Call], tasks: TaskGroup) -> None:
        self._wire = wire
        self._tasks = tasks
        self._running: dict[int, anyio.CancelScope] = {}

    async def serve(self) -> None:
        with suppress(*STREAM_ENDED):
            while True:
                call, attachments = await self._wire.receive()
                if call.request is not None:
                    self._running[call.id] = anyio.CancelScope()
                    self._tasks.start_soon(self._answer, call, attachments)
                elif scope := self._running.get(call.id):
                    scope.cancel()

    async def _answer(self, call: Call, attachments: list[TempFile]) -> None:
        with self._running[call.id], suppress(*STREAM_ENDED):
            reply = Reply(call.id)
            try:
                reply.result = msgspec.Raw(msgspec.json.encode(await self._do(call, attachments)))
            except Exception as error:
                reply.error = _explain(error)
            await self._wire.send(reply)
        del self._running[call.id]
        for attachment in attachments:
            attachment.close()

    async def _do(self, call: Call, attachments: list[TempFile]) -> object:
        async def report(share: float) -> None:
            await self._wire.send(Reply(call.id, progress=share))

        assert call.request is not None
        if not isinstance(call.request, protocol.Open):
            return await self._service.answer(call.request, attachments, report)
        try:
            from .service import Service
        except ModuleNotFoundError as error:
            raise Unavailable(
                f"Retrieval needs the package {error.name}, which is missing: it has no build for "
                "some platforms. Install it, or remove resources.rag. Then restart."
            ) from None
        self._service = await Service.open(call.request, self._tasks)
        return None


def _explain(error: BaseException) -> tuple[int, str]:
    """The code and message that a caller gets for an error."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RpcError):
        return error.code, str(error)
    log.error("a request to the retrieval engine failed", exc_info=error)
    if lance_errors.is_io_failure(error):  # its message names the store, so callers don't get it
        return ToolError.code, "The collection's storage failed. The gateway's log has the cause."
    return InternalError.code, "The retrieval engine failed. The gateway's log has the cause."


async def _serve() -> None:
    stream = await UNIXSocketStream.from_socket(socket.socket(fileno=os.dup(0)))
    async with anyio.create_task_group() as tasks:
        await Server(Wire(stream, Call), tasks).serve()
        os._exit(0)  # nobody is left to answer, and a download or an index build could take long


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    sys.setswitchinterval(0.001)  # a thread parsing a large file shouldn't hold searches up
    sys.setrecursionlimit(4_000)  # whatever nesting the gateway could encode must decode here
    anyio.run(_serve, backend_options={"use_uvloop": True})
