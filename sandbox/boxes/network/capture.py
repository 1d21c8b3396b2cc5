"""Getting sockets inside a local box's network namespace, from `in_box.capture`."""

import logging
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import NamedTuple

import anyio

from sandbox.boxes.linux.own_program import own_program

logger = logging.getLogger(__name__)

_PROGRAM = own_program(f"{__package__}.capture_program")


class CapturedNetwork(NamedTuple):
    """The gateway's sockets in a box's network. None of them blocks."""

    #: Netfilter's log, which gets the DNS queries and the SYNs in place of their destinations.
    log: socket.socket
    #: Sends IP packets into the box. A SYN from here is not logged, and reaches `listener`.
    sender: socket.socket
    listener: socket.socket


Capture = Callable[[], AbstractAsyncContextManager[CapturedNetwork | None]]


class Capturer:
    """Gets the sockets for all the boxes of a provider."""

    def __init__(self) -> None:
        self._problem: str | None = None
        #: `capture_program`, once a box has needed it, and its stdin.
        self._program: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def close(self) -> None:
        if self._program:
            (process, requests), self._program = self._program, None
            requests.close()
            process.kill()
            process.wait()

    def describe(self) -> str:
        outcome = f"have no network, as {self._problem}" if self._problem else "are served too"
        return f"programs that ignore http_proxy {outcome}"

    @asynccontextmanager
    async def capture(self, source: int | socket.socket) -> AsyncIterator[CapturedNetwork | None]:
        """Yield the sockets of a box that is starting. Yields None, and logs why, if that fails.

        Args:
            source: Where a box that sets itself up will answer, or else the pid of its starter.
        """
        with ExitStack() as stack:
            try:
                with await self._request(source) if isinstance(source, int) else source as answer:
                    await anyio.wait_readable(answer)
                    descriptors = _receive(answer, may_end=answer is source)
            except OSError as error:
                if self._problem != str(error):
                    self._problem = str(error)
                    logger.warning("In a box, %s", self.describe())
                descriptors = []
            sockets = [stack.enter_context(socket.socket(fileno=fd)) for fd in descriptors]
            for one in sockets:
                one.setblocking(False)
            yield CapturedNetwork(*sockets) if sockets else None

    async def _request(self, pid: int) -> socket.socket:
        """Have `capture_program` set a box up, and return where it will answer."""
        if not self._program or self._program[0].poll() is not None:
            self.close()
            self._program = _start_program()
        requests = self._program[1]
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, ExitStack() as undo:
            undo.enter_context(ours)
            while True:
                try:
                    socket.send_fds(requests, [b"%d" % pid], [theirs.fileno()])
                    break
                except BlockingIOError:  # hundreds of boxes are starting
                    await anyio.sleep(0.01)
            undo.pop_all()
        return ours


def _receive(answer: socket.socket, *, may_end: bool) -> list[int]:
    """Read an answer. If the box itself was to give it, silence means that it failed to start."""
    text, ancillary, _, _ = answer.recvmsg(1024, socket.CMSG_SPACE(12), socket.MSG_CMSG_CLOEXEC)
    descriptors = [fd for _, _, data in ancillary for fd in memoryview(data).cast("i")]
    if len(descriptors) == len(CapturedNetwork._fields) or (may_end and not text):
        return descriptors
    for fd in descriptors:
        socket.close(fd)
    raise OSError(text.decode().strip(".") or "the gateway ran out of files or processes")


def _start_program() -> "tuple[subprocess.Popen[bytes], socket.socket]":
    requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    requests.setblocking(False)
    with theirs:
        process = subprocess.Popen(
            _PROGRAM,
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            env={},
            start_new_session=True,
        )
    return process, requests
