"""Limiting the number of files in bubblewrap boxes, for which bubblewrap has no option.

An empty file takes none of a tmpfs's size, but about 1 kB of memory, which no kill frees.
"""

import logging
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import anyio

from sandbox.boxes.linux.watch_list import WatchList

logger = logging.getLogger(__name__)

_REMOUNT = (sys.executable, "-I", "-S", str(Path(__file__).with_name("remount.py")))
#: More than a box can make.
_FILES_PER_SECOND = 2_000_000


class FileQuota:
    def __init__(self, counts: Mapping[str, int]) -> None:
        """`counts` says how many files, directories and links each tmpfs may hold, by its path."""
        self._counts = counts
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
            await anyio.sleep(sum(self._counts.values()) / _FILES_PER_SECOND)
            boxes, self._waiting = self._waiting, WatchList()
            if boxes and (problem := await self._remount(boxes)):
                logger.warning("The number of files in a box could not be limited: %s", problem)

    async def _remount(self, boxes: set[int]) -> str:
        command = [*_REMOUNT, *(str(word) for entry in self._counts.items() for word in entry)]
        run = partial(
            subprocess.run, command, input=" ".join(map(str, boxes)), capture_output=True, text=True
        )
        try:
            return (await anyio.to_thread.run_sync(run)).stderr.strip().rpartition("\n")[2]
        except OSError as error:
            return str(error)
