"""Keeps one session's pages from filling the driver's memory, which all sessions depend on.

The driver keeps what pages log and request, whatever its size, and can't say whose that is. So its
growth is charged to the browsers in proportion to what they logged meanwhile, and one that is
charged too much is ended. No charge exceeds what the browser itself has logged: the pictures and
results that pass through the driver never count, whatever its neighbours do.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import anyio
import psutil

from sandbox.concurrency.notifier import Notifier
from sandbox.server.backends.resources.browser.chromium.instance import Chromium

_MB = 2**20
#: One browser's limit. It is under the 512 MB at which a single message would crash Node.js.
MAX_CHARGE_MB = 256
#: Past this size of the driver, a much smaller charge is too much.
_FULL_DRIVER_MB = 1536
_MAX_CHARGE_WHEN_FULL_MB = 32
#: A smaller change in the driver's size is not worth asking every browser about.
_STEP_MB = 16
_INTERVAL = 0.1


@dataclass
class _Account:
    chromium: Chromium
    #: The browser's `logged_bytes` at the last check.
    logged: int = 0
    charge: float = 0


class DriverGuard:
    """Measures the driver while any session has a browser, and ends one that fills it."""

    def __init__(self) -> None:
        self._accounts: dict[int, _Account] = {}
        self._opened = Notifier()
        #: The driver's memory when it was last charged for.
        self._size = 0

    @contextmanager
    def watching(self, chromium: Chromium) -> Iterator[None]:
        """Keep an account for a browser until the block ends."""
        self._accounts[id(chromium)] = _Account(chromium)
        self._opened.notify()
        try:
            yield
        finally:
            del self._accounts[id(chromium)]

    async def run(self) -> None:
        while True:
            while not self._accounts:
                await self._opened.wait()
            await anyio.sleep(_INTERVAL)
            with suppress(psutil.Error):  # the driver has died
                await self.check()

    async def check(self) -> None:
        """Charge for the driver's change in size, and end a browser that is over its limit."""
        if not (accounts := list(self._accounts.values())):
            return
        size = accounts[-1].chromium.processes.driver.memory_info().rss
        if not size:  # it has died
            return
        before = self._size or size
        if self._size and abs(size - before) < _STEP_MB * _MB:
            return
        self._size = size
        await anyio.to_thread.run_sync(_charge, accounts, before, size)
        largest = max(accounts, key=lambda account: account.charge)
        most = _MAX_CHARGE_WHEN_FULL_MB if size > _FULL_DRIVER_MB * _MB else MAX_CHARGE_MB
        if size > before and largest.charge > most * _MB:
            largest.chromium.mark_crashed(
                f"The browser met its limit of {most} MB of console messages and requests."
            )


def _charge(accounts: list[_Account], before: int, after: int) -> None:
    """Share out the driver's change in size among the accounts."""
    totals = [account.chromium.logged_bytes() for account in accounts]
    added = [max(new - account.logged, 0) for account, new in zip(accounts, totals, strict=True)]
    kept = min((after - before) / (sum(added) or 1), 1)
    for account, total, new in zip(accounts, totals, added, strict=True):
        charge = account.charge + new * kept if after > before else account.charge * after / before
        # A result counts as logged until all of it has arrived, so the total can fall.
        account.logged, account.charge = total, min(charge, total)
