"""HTTP with bounded retries."""

import importlib
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio

from sandbox.net.egress import Egress
from sandbox.net.http.messages import Interrupted, Reply, Request
from schemas.errors import TimedOut

_PASSING_TROUBLE = {429, 500, 502, 503, 504, 529}
_FIRST_PAUSE = 0.5

_exchange: Callable[[Egress, Request], Awaitable[Reply]] | None = None


@contextmanager
def deadline(seconds: float, setting: str) -> Iterator[None]:
    """Limit a whole call, and name the setting that did."""
    with anyio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise TimedOut(f"No complete answer came within {seconds:g} s ({setting}).")


async def fetch(egress: Egress, request: Request, retries: int) -> Reply:
    """Send a request under a `deadline`. After a passing failure, pause and send it again.

    A reply is returned whatever its status, and at once if it asks for a longer pause than the
    deadline leaves.
    """
    global _exchange
    if _exchange is None:  # importing httpx and reading certificates would stall the loop
        name = f"{__package__}.exchange"
        _exchange = (await anyio.to_thread.run_sync(importlib.import_module, name)).exchange
    for attempt in range(retries):
        pause = _FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1)
        try:
            reply = await _exchange(egress, request)
        except Interrupted:
            pass
        else:
            if reply.status not in _PASSING_TROUBLE:
                return reply
            if (asked := reply.retry_after) is not None:
                pause = asked
            if anyio.current_time() + pause >= anyio.current_effective_deadline():
                return reply
        await anyio.sleep(pause)
    return await _exchange(egress, request)
