"""Keeps one session's pages from filling the driver's memory, which all sessions depend on.

The driver holds on to what pages log and request, whatever its size. Its growth is charged to the
browsers in proportion to what they sent it meanwhile, and one that is charged too much is ended.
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
    sent: int
    charge: float = 0


class DriverGuard:
    def __init__(self) -> None:
        self._accounts: dict[int, _Account] = {}
        self._opened = Notifier()
        #: The driver's memory when it was last charged for.
        self._size = 0

    @contextmanager
    def watching(self, chromium: Chromium) -> Iterator[None]:
        self._accounts[id(chromium)] = _Account(chromium, chromium.processes.bytes_sent())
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
            if self._accounts:
                with suppress(psutil.Error):  # the driver has died
                    await self._check(list(self._accounts.values()))

    async def _check(self, accounts: list[_Account]) -> None:
        size = accounts[-1].chromium.processes.driver.memory_info().rss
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
    """Share out the driver's change in size. Nobody is charged more than it has sent."""
    totals = [account.chromium.processes.bytes_sent() for account in accounts]
    news = [max(total - account.sent, 0) for account, total in zip(accounts, totals, strict=True)]
    kept = min((after - before) / (sum(news) or 1), 1)
    for account, new in zip(accounts, news, strict=True):
        account.sent += new
        if after > before:
            account.charge += new * kept
        else:
            account.charge *= after / before
