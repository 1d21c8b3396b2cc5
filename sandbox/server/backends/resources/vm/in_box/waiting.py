"""How a request waits, and how it fails."""

from __future__ import annotations

import select


class Failure(Exception):
    """Its message reaches the caller."""


def pause(seconds: float, *descriptors: int) -> bool:
    """Wait until one of `descriptors` can be read, and say whether one can.

    The gateway makes one request at a time. So more input, or its end, means that nobody waits
    for this one any longer.
    """
    ready, _, _ = select.select([0, *descriptors], [], [], seconds)
    if 0 in ready:
        raise Failure("The request was abandoned.")
    return bool(ready)
