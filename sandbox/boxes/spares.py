"""Boxes made ahead of need. Each goes to one session, and none ever comes back."""

import logging
from collections import deque
from collections.abc import Callable

import anyio

from sandbox.boxes.running import RunningBox
from sandbox.change import Change
from schemas.errors import ToolError

logger = logging.getLogger(__name__)

#: Making a box takes a core for a while, so the session that took one is served first.
_REFILL_DELAY = 0.02
_RETRY_DELAY = 10
_MADE_AT_ONCE = 4


class Spares:
    def __init__(self) -> None:
        self._ready: deque[RunningBox] = deque()
        self._making = 0
        self._taken = Change()

    def __len__(self) -> int:
        return len(self._ready)

    def take(self) -> RunningBox | None:
        self._taken.announce()
        while self._ready:
            if (box := self._ready.popleft()).link.loss is None:
                return box
        return None

    async def keep(self, count: int, make: Callable[[], RunningBox]) -> None:
        """Keep `count` boxes ready, until cancelled."""
        async with anyio.create_task_group() as makers:
            for _ in range(min(count, _MADE_AT_ONCE)):
                makers.start_soon(self._refill, count, make)

    async def _refill(self, count: int, make: Callable[[], RunningBox]) -> None:
        while True:
            while len(self._ready) + self._making >= count:
                await self._taken.wait()
                await anyio.sleep(_REFILL_DELAY)
            self._making += 1
            box = make()
            try:
                await box.wait_until_ready()
                await box.link.open("shell.prepare", {"name": "main"}).result(type(None))
                self._ready.append(box)
            except ToolError as error:
                logger.warning("A spare box could not be made: %s", error)
                await box.destroy()
                await anyio.sleep(_RETRY_DELAY)
            finally:
                self._making -= 1
