"""The smallest event loop that will do: tasks wait for descriptors, a condition or a timeout."""

from __future__ import annotations

import os
import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Generator, Sequence
    from typing import Any

    Task = Coroutine[Any, Any, Any]

_LONGEST_SLEEP = 3600


class wait:  # noqa: N801 (it reads as a function)
    """Suspend until any one of the given things happens, and return the descriptors now ready.

    `until` is asked again whenever anything happens, so no task has to wake another.
    """

    __slots__ = ("deadline", "read", "until", "write")

    def __init__(
        self,
        until: Callable[[], object] | None = None,
        *,
        read: Sequence[int] = (),
        write: Sequence[int] = (),
        timeout: float | None = None,
    ) -> None:
        self.until, self.read, self.write = until, read, write
        self.deadline = None if timeout is None else time.monotonic() + timeout

    def __await__(self) -> Generator[wait, list[int], list[int]]:
        return (yield self)


_waiting: dict[Task, wait] = {}


def start(task: Task) -> None:
    """Run a coroutine up to its first wait now, and the rest later. It must not raise."""
    _step(task, None)


def cancel(task: Task) -> None:
    """Stop a task where it waits. Its `finally` blocks run, and must not await."""
    if task in _waiting and not task.cr_running:  # type: ignore[attr-defined]
        del _waiting[task]
        task.close()


def run(main: Task, before_sleep: Callable[[], None]) -> None:
    """Run tasks until `main` returns."""
    start(main)
    while main in _waiting:
        before_sleep()
        events = _poll()
        now = time.monotonic()
        for task, need in list(_waiting.items()):
            if _waiting.get(task) is not need:
                continue  # an earlier task of this round cancelled it
            try:
                ready = [fd for fd in need.read if events.get(fd, 0) & ~select.POLLOUT]
                if need.write:
                    ready += [fd for fd in need.write if events.get(fd, 0) & ~select.POLLIN]
                due = ready or (need.until and need.until())
            except Exception as error:
                _step(task, None, error)
                continue
            if due or (need.deadline and need.deadline <= now):
                _step(task, ready)


def _poll() -> dict[int, int]:
    """Sleep until something happens. A wait that is faulty fails its own task, and no other."""
    masks: dict[int, int] = {}
    poller = select.poll()
    now = time.monotonic()
    deadline = now + _LONGEST_SLEEP
    for task, need in _waiting.items():
        try:
            for fd in need.read:
                masks[fd] = masks.get(fd, 0) | select.POLLIN
                poller.register(fd, masks[fd])
            for fd in need.write:
                masks[fd] = masks.get(fd, 0) | select.POLLOUT
                poller.register(fd, masks[fd])
            if need.until and need.until():
                deadline = now
            elif need.deadline and need.deadline < deadline:
                deadline = need.deadline
        except Exception as error:
            _step(task, None, error)
            return {}
    return dict(poller.poll(max(deadline - now, 0) * 1000))


def _step(task: Task, ready: list[int] | None, error: Exception | None = None) -> None:
    try:
        need = task.throw(error) if error else task.send(ready)
        while type(need) is not wait:
            need = task.throw(TypeError("in-box code can't use asyncio: await `wait` instead"))
        _waiting[task] = need
    except StopIteration:
        _waiting.pop(task, None)


def read_now(fd: int, size: int) -> bytes | None:
    """Read from a non-blocking descriptor: None if it has nothing yet, b"" at its end."""
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return None
    except OSError:  # a terminal whose other side closed, or a connection that was reset
        return b""


async def write_all(fd: int, data: bytes) -> None:
    """Write to a non-blocking descriptor."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            await wait(write=[fd])
