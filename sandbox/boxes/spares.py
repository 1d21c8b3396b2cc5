"""Spare boxes, which are made ahead so that a session need not wait for one."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import anyio

from sandbox.boxes.box import Box
from sandbox.boxes.instance import RunningBox
from sandbox.boxes.providers.base import Provider
from sandbox.concurrency.notifier import Notifier

logger = logging.getLogger(__name__)

#: Making a box takes a core for a while, so the session that took one is served first.
_REFILL_DELAY = 0.02
_RETRY_DELAY = 10
_MADE_AT_ONCE = 4


class Spares:
    """The spare boxes that are ready, and the making of more."""

    def __init__(self) -> None:
        #: Each is called with every new spare, before a session can take it.
        self.preparers: list[Callable[[Box], Awaitable[None]]] = []
        #: Each with its provider's fingerprint from just before it was made.
        self._ready: deque[tuple[RunningBox, object]] = deque()
        self._making = 0
        self._wanted = Notifier()

    def __len__(self) -> int:
        return len(self._ready)

    async def take(self, provider: Provider) -> RunningBox | None:
        """Return a spare that is as a new box would be, if there is one."""
        self._wanted.notify()
        while self._ready:
            # Taken first, or every session of a burst would check the same one.
            box, then = self._ready.popleft()
            with ExitStack() as undo:
                undo.callback(box.discard)
                if then == await provider.fingerprint() and box.link.loss is None:
                    undo.pop_all()
                    return box
        return None

    async def keep(self, provider: Provider, make: Callable[[], RunningBox]) -> None:
        """Keep as many boxes ready as `box.spares` says, until cancelled."""
        count = provider.config.spares
        if count is None:  # a gateway that never needs a box never has one
            count = provider.default_spares
            await self._wait_until_wanted()
        async with anyio.create_task_group() as makers:
            for _ in range(min(count, _MADE_AT_ONCE)):
                makers.start_soon(self._refill, count, provider, make)

    async def _wait_until_wanted(self) -> None:
        await self._wanted.wait()
        await anyio.sleep(_REFILL_DELAY)

    async def _refill(self, count: int, provider: Provider, make: Callable[[], RunningBox]) -> None:
        while True:
            while len(self._ready) + self._making >= count:
                await self._wait_until_wanted()
            self._making += 1
            fingerprint = await provider.fingerprint()
            box = make()
            try:
                await box.wait_until_ready()
                for prepare in self.preparers:
                    await prepare(Box(box.wait_until_ready, box.egress))
                self._ready.append((box, fingerprint))
            except Exception as error:  # a plugin's `prepare_box` may raise anything
                logger.warning("A spare box could not be made: %s", error)
                await box.destroy()
                await anyio.sleep(_RETRY_DELAY)
            finally:
                self._making -= 1
