"""Getting sockets inside a local box's network namespace, from `capture_program`."""

import logging
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import anyio

logger = logging.getLogger(__name__)

_PROGRAM = (sys.executable, "-I", "-S", str(Path(__file__).with_name("capture_program.py")))


class CapturedNetwork(NamedTuple):
    """The gateway's sockets in a box's network. None of them blocks."""

    #: Netfilter's log, which gets the DNS queries and the SYNs in place of their destinations.
    log: socket.socket
    #: Sends IP packets into the box. A SYN from here is not logged, and reaches `listener`.
    sender: socket.socket
    listener: socket.socket


Capture = Callable[[], AbstractAsyncContextManager[CapturedNetwork | None]]


class Capturer:
    """Runs `capture_program` for all the boxes of a provider."""

    def __init__(self) -> None:
        self._problem: str | None = None
        self._start()

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()

    def describe(self) -> str:
        outcome = f"have no network, as {self._problem}" if self._problem else "are served too"
        return f"programs that ignore http_proxy {outcome}"

    @asynccontextmanager
    async def capture(self, pid: int) -> AsyncIterator[CapturedNetwork | None]:
        """Set up the box that a process is starting. Yields None, and logs why, if that fails."""
        with ExitStack() as stack:
            try:
                descriptors = await self._request(pid)
            except OSError as error:
                if self._problem != str(error):
                    self._problem = str(error)
                    logger.warning("In a box, %s", self.describe())
                descriptors = []
            sockets = [stack.enter_context(socket.socket(fileno=fd)) for fd in descriptors]
            for one in sockets:
                one.setblocking(False)
            yield CapturedNetwork(*sockets) if sockets else None

    async def _request(self, pid: int) -> list[int]:
        if self._process.poll() is not None:
            self._requests.close()
            self._start()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                while True:
                    try:
                        socket.send_fds(self._requests, [b"%d" % pid], [theirs.fileno()])
                        break
                    except BlockingIOError:  # hundreds of boxes are starting
                        await anyio.sleep(0.01)
            await anyio.wait_readable(ours)
            text, ancillary, _, _ = ours.recvmsg(
                1024, socket.CMSG_SPACE(12), socket.MSG_CMSG_CLOEXEC
            )
        descriptors = [fd for _, _, data in ancillary for fd in memoryview(data).cast("i")]
        if len(descriptors) == len(CapturedNetwork._fields):
            return descriptors
        for fd in descriptors:
            socket.close(fd)
        raise OSError(text.decode().strip(".") or "the gateway ran out of files or processes")

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                _PROGRAM,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )
