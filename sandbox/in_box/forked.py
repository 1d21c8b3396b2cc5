"""Work that may take any time or memory, done in a copy of the supervisor that can be killed."""

from __future__ import annotations

import marshal
import os

from . import children, failures, loop, proctable, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any, NoReturn, TypeVar

    T = TypeVar("T")
else:
    import _signal as signal


async def run_in_fork(function: Callable[[], T]) -> T:
    """Return a function's plain value, or raise its error. Cancelling ends the fork."""
    reading, writing = os.pipe()
    pid = 0
    try:
        # Held back until the fork has dropped our handler, which would swallow it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            pid = os.fork()
            if pid == 0:
                _work(function, writing)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            os.close(writing)
        answer = bytearray()
        while await loop.wait(read=[reading]) and (data := os.read(reading, wire.CHUNK_BYTES)):
            answer += data
        pid = 0
    finally:
        os.close(reading)
        if pid:
            proctable.send_signal([pid], signal.SIGTERM)
    value: T
    try:
        value, failure = marshal.loads(answer)
    except EOFError:
        raise failures.ForkKilled("The process doing this work was killed.") from None
    if failure:
        kind, errno, message = failure
        raise failures.KINDS[kind](message) if kind else OSError(errno, message)
    return value


def ignore_cancelling() -> None:
    """In a fork: from here on, cancelling doesn't end it. For a last step that must not be torn."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _work(function: Callable[[], Any], pipe: int) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        # A copy of a descriptor would keep the gateway's stream or a job's stdin from ending.
        os.closerange(3, pipe)
        os.closerange(pipe + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        children.detach_from_supervisor()
        try:
            answer = marshal.dumps((function(), None))
        except (Exception, SystemExit) as error:
            answer = marshal.dumps((None, failures.describe(error)))
        with open(pipe, "wb") as file:
            file.write(answer)
    finally:
        os._exit(0)
