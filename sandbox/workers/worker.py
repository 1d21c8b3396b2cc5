"""The gateway's end of one worker. Once it has had a job, all that it says is untrusted."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Self, TypeVar

import anyio
import msgspec

from sandbox.workers.confinement import Protections
from sandbox.workers.fork_server import HEADER, MAX_MESSAGE_CHARS, REQUEST_BYTES, Status
from schemas.errors import OverLimit, ToolError, Unavailable

T = TypeVar("T")

_START_TIMEOUT = 60
_MAX_MESSAGE_BYTES = 8 * MAX_MESSAGE_CHARS
_Message = Annotated[str, msgspec.Meta(max_length=MAX_MESSAGE_CHARS)]
# The fork server finds this package wherever the gateway did.
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from sandbox.workers.fork_server import *; main()"
#: All that it gets of the environment: what Python may need in order to start.
_KEPT_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE")


class WorkerCrashed(ToolError):
    """A worker died, raised an unexpected exception or broke the protocol."""


class _ForkServer:
    """A handle on the fork server, which starts when needed and ends when its socket closes."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def request_worker(self, request: bytes, descriptors: list[int]) -> None:
        if self._running and self._running[0].poll() is not None:
            self._running[1].close()
            self._running = None
        self._running = self._running or self._start()
        socket.send_fds(self._running[1], [request.ljust(REQUEST_BYTES)], descriptors)

    @staticmethod
    def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, "towline-workers", *map(os.path.abspath, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ},
                start_new_session=True,  # Ctrl-C is for the gateway to handle
            )
        return process, ours


_fork_server = _ForkServer()


class Worker:
    """A confined process that runs one function, for one job at a time."""

    protections: Protections

    def __init__(self, channel: socket.socket, lease: socket.socket) -> None:
        channel.setblocking(False)
        self._channel = channel
        self._lease = lease

    @classmethod
    async def start(
        cls, function: Callable[..., object], preload: Callable[[], object] | None, memory: int
    ) -> Self:
        request = pickle.dumps((function, preload, memory))
        (channel, its_channel), (lease, its_lease) = socket.socketpair(), socket.socketpair()
        worker = cls(channel, lease)
        try:
            with its_channel, its_lease:
                _fork_server.request_worker(request, [its_channel.fileno(), its_lease.fileno()])
            with anyio.fail_after(_START_TIMEOUT):
                worker.protections = await worker._reply(Protections, _MAX_MESSAGE_BYTES)
        except BaseException as error:
            worker.kill()
            if isinstance(error, OSError | WorkerCrashed):
                raise Unavailable(
                    "A worker process could not start. The gateway's log may say why."
                ) from error
            raise
        return worker

    def kill(self) -> None:
        self._lease.close()
        self._channel.close()

    async def run(self, args: tuple[object, ...], returns: type[T], max_bytes: int) -> T:
        """Run one job. Raises the function's ToolError, MemoryError or WorkerCrashed."""
        request = pickle.dumps(args, pickle.HIGHEST_PROTOCOL)
        with suppress(ConnectionError):  # its reply may say why it stopped reading
            await asyncio.get_running_loop().sock_sendall(self._channel, request)
        del request
        return await self._reply(returns, max_bytes)

    async def _reply(self, returns: type[T], max_bytes: int) -> T:
        status, size = HEADER.unpack(await self._receive(HEADER.size))
        if size > (max_bytes if status == Status.RETURNED else _MAX_MESSAGE_BYTES):
            raise WorkerCrashed("its reply was too long")
        payload = await self._receive(size)
        try:
            match status:
                case Status.RETURNED:
                    return msgspec.msgpack.decode(payload, type=returns)
                case Status.REFUSED:
                    code, message = msgspec.msgpack.decode(payload, type=tuple[int, _Message])
                    raise OverLimit(message) if code == OverLimit.code else ToolError(message)
                case Status.FAILED:
                    raise WorkerCrashed(msgspec.msgpack.decode(payload, type=_Message))
                case Status.OUT_OF_MEMORY:
                    raise MemoryError
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            pass
        raise WorkerCrashed("its reply was malformed")

    async def _receive(self, size: int) -> bytearray:
        data, loop = bytearray(), asyncio.get_running_loop()
        with suppress(ConnectionError):
            while len(data) < size and (
                piece := await loop.sock_recv(self._channel, min(size - len(data), 2**18))
            ):
                data += piece
        if len(data) < size:
            raise WorkerCrashed("the process died")
        return data
