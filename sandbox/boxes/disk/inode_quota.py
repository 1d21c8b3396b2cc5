"""Limiting the number of files in /dev/shm, for which bubblewrap has no option.

An empty file takes none of a tmpfs's size, but about 1 kB of memory, which no kill frees.
"""

import logging
import subprocess
from functools import partial

import anyio

from sandbox.boxes.linux.own_program import own_program
from sandbox.boxes.linux.watch_list import WatchList

logger = logging.getLogger(__name__)

_REMOUNT = own_program(f"{__package__}.remount")
#: More than a box can make.
_FILES_PER_SECOND = 2_000_000


class InodeQuota:
    """Holds the /dev/shm of each box that bwrap starts to `count` files, directories and links."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._waiting = WatchList[int]()

    async def cover(self, bwrap: int) -> None:
        """Run this beside a box that has started, and cancel it before its bwrap is reaped."""
        self._waiting.add(bwrap)
        try:
            await anyio.sleep_forever()
        finally:
            self._waiting.discard(bwrap)

    async def keep_imposing(self) -> None:
        while True:
            await self._waiting.wait_for_any()
            # The program takes as long to start as a box does, so boxes share one run of it, for
            # which they can wait until they might have met their quota.
            await anyio.sleep(self._count / _FILES_PER_SECOND)
            boxes, self._waiting = self._waiting, WatchList()
            if boxes and (problem := await self._remount(boxes)):
                logger.warning("The number of files in a box could not be limited: %s", problem)

    async def _remount(self, boxes: set[int]) -> str:
        command = [*_REMOUNT, *map(str, (self._count, *boxes))]
        run = partial(subprocess.run, command, capture_output=True, text=True)
        try:
            return (await anyio.to_thread.run_sync(run)).stderr.strip().rpartition("\n")[2]
        except OSError as error:
            return str(error)
