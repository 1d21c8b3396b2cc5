"""The client of the retrieval engine, a child process that holds LanceDB and the models.

They run apart because importing them and loading a model hold the GIL for whole seconds, and
because a crash in their native code must not take sessions down.
"""

import itertools
import math
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import msgspec
from anyio.abc import UNIXSocketStream
from anyio.streams.memory import MemoryObjectSendStream

from schemas import errors

from .protocol import STREAM_ENDED, Call, Open, Reply, Request, TempFile, Wire
from .settings import RagSettings

Result = TypeVar("Result")
OnProgress = Callable[[float], Awaitable[None]]

_ERRORS = {kind.code: kind for kind in vars(errors).values() if hasattr(kind, "code")}
_STOPPED = (
    "The retrieval engine stopped unexpectedly; the gateway's log may say why. Stored "
    "collections are intact. Call again to restart it."
)
# The child finds this package wherever the gateway did, and nothing in its working directory.
_MAIN = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from sandbox.server.backends.resources.rag.engine.server import main; main()"
)
# BLAS threads would spin between the small products that searches ask for.
_QUIET = {"OPENBLAS_NUM_THREADS": "1", "LANCEDB_LOG": "error", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Left to itself, glibc keeps what each of LanceDB's threads has freed, which doubles the peak.
_MALLOC = {
    "MALLOC_ARENA_MAX": "2",
    "MALLOC_MMAP_THRESHOLD_": str(2**20),
    "MALLOC_TRIM_THRESHOLD_": str(8 * 2**20),
}


class Process:
    """One engine process. It exits when its socket closes, so it can't outlive its parent."""

    def __init__(self, process: anyio.abc.Process, stream: UNIXSocketStream) -> None:
        self.alive = True
        self.scope = anyio.CancelScope()
        self._process = process
        self._stream = stream
        self._wire = Wire(stream, Reply)
        self._ids = itertools.count()
        self._waiting: dict[int, MemoryObjectSendStream[Reply]] = {}

    @classmethod
    async def spawn(cls) -> "Process":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await anyio.open_process(
                [sys.executable, "-c", _MAIN, *sys.path],
                stdin=theirs.fileno(),
                stdout=None,
                stderr=None,
                env=_QUIET | _MALLOC | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        return cls(process, await UNIXSocketStream.from_socket(ours))

    async def run(self) -> None:
        """Hand replies to their callers until the process or `scope` ends, then reap it."""
        try:
            with self.scope, suppress(*STREAM_ENDED):
                while True:
                    reply, _ = await self._wire.receive()
                    waiter = self._waiting.get(reply.id)
                    # A caller that is behind misses progress; it holds nobody else up.
                    if waiter and (
                        reply.progress is None or not waiter.statistics().current_buffer_used
                    ):
                        waiter.send_nowait(reply)
        finally:
            self.alive = False
            for waiter in self._waiting.values():
                waiter.close()
            with anyio.CancelScope(shield=True):
                with suppress(ProcessLookupError):
                    self._process.kill()  # safe at any moment: a commit is all or nothing
                await self._stream.aclose()
                await self._process.aclose()

    async def call(
        self, request: Request, attachments: Sequence[TempFile], on_progress: OnProgress | None
    ) -> msgspec.Raw:
        call_id = next(self._ids)
        self._waiting[call_id], replies = anyio.create_memory_object_stream[Reply](math.inf)
        try:
            await self._wire.send(Call(call_id, request), attachments)
            while (reply := await replies.receive()).progress is not None:
                if on_progress:
                    await on_progress(reply.progress)
        except (anyio.EndOfStream, *STREAM_ENDED):
            raise errors.ToolError(_STOPPED) from None
        except RecursionError:
            raise errors.OverLimit("The metadata or the filter is nested too deep.") from None
        except BaseException:
            with anyio.CancelScope(shield=True), suppress(*STREAM_ENDED):
                await self._wire.send(Call(call_id, None))
            raise
        finally:
            self._waiting.pop(call_id).close()
            replies.close()
        if reply.error:
            code, message = reply.error
            raise _ERRORS[code](message)
        return reply.result


class Engine:
    """The retrieval engine. If its process has died, the next call starts another.

    Args:
        reserve_mb: The free space to leave on the collections' disk.
        start_task: Runs a function for as long as its caller lives. Cancelling that task
            stops the process.
    """

    def __init__(
        self,
        settings: RagSettings,
        reserve_mb: int,
        start_task: Callable[[Callable[[], Any]], object],
    ) -> None:
        self._open = Open(settings, reserve_mb)
        self._start_task = start_task
        self._starting = anyio.Lock(fast_acquire=True)
        self._process: Process | None = None

    async def start(self) -> Process:
        """Return the running process, starting one if there is none."""
        async with self._starting:
            if self._process is None or not self._process.alive:
                with anyio.CancelScope(shield=True):
                    process = await Process.spawn()
                    self._start_task(process.run)
                try:
                    await process.call(self._open, (), None)
                except BaseException:
                    process.scope.cancel()
                    raise
                self._process = process
            return self._process

    async def call(
        self,
        request: Request,
        result: type[Result],
        attachments: Sequence[TempFile] = (),
        on_progress: OnProgress | None = None,
    ) -> Result:
        """Send a request, and return its result. Cancelling the call cancels the request."""
        process = await self.start()
        return msgspec.json.decode(
            await process.call(request, attachments, on_progress), type=result
        )
