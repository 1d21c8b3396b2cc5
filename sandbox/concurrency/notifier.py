"""Waiting for some state to change."""

import anyio


class Notifier:
    """A condition variable without the lock, which tasks on one event loop don't need.

    Use it as `while not done: await change.wait()`. With nobody waiting, it costs nothing.
    """

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None
