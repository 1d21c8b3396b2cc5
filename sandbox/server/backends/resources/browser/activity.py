"""Waiting for what pages have begun."""

from collections.abc import Hashable

import anyio

from sandbox.concurrency.notifier import Notifier


class Activity:
    """Things under way, each with a time after which it is no longer waited for."""

    def __init__(self) -> None:
        self._deadlines: dict[Hashable, float] = {}
        self._changed = Notifier()
        #: How many have ended since the last `forget`.
        self.ended = 0

    def begin(self, what: Hashable, patience: float) -> None:
        self._deadlines[what] = anyio.current_time() + patience

    def end(self, what: Hashable) -> None:
        if self._deadlines.pop(what, None):
            self.ended += 1
            self._changed.notify()

    def forget(self) -> None:
        self._deadlines.clear()
        self.ended = 0

    async def wait(self, give_up: float) -> bool:
        """Wait for all of them, until `give_up` at most. Return whether there were any."""
        waited = False
        while (until := min(max(self._deadlines.values(), default=0), give_up)) > (
            anyio.current_time()
        ):
            waited = True
            with anyio.CancelScope(deadline=until):
                await self._changed.wait()
        return waited
