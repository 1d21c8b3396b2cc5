"""How an exception travels: from a fork to the supervisor, and from there to the gateway."""

from __future__ import annotations

import os

from schemas.errors import InvalidParams, NotPermitted, OverLimit, TimedOut, ToolError, Unavailable

_ENOMEM = 12
_LONGEST_MESSAGE = 4000


class ForkKilled(ToolError):
    """A fork ended without an answer, as when the box runs out of memory."""


#: The classes that arrive as themselves, by name.
KINDS: dict[str, type[ToolError]] = {
    kind.__name__: kind
    for kind in (InvalidParams, NotPermitted, OverLimit, TimedOut, Unavailable, ForkKilled)
}


def describe(error: Exception) -> tuple[str, int | None, str]:
    """Return an exception's key in KINDS or "", the kernel's errno if any, and its message."""
    if isinstance(error, MemoryError):
        error = OSError(_ENOMEM, os.strerror(_ENOMEM))
    kind = next((name for name in KINDS if isinstance(error, KINDS[name])), "")
    errno = error.errno if isinstance(error, OSError) else None
    if isinstance(error, OSError) and error.strerror:
        message = error.strerror + (f": {error.filename}" if error.filename else "")
    else:
        message = str(error) or type(error).__name__
    return kind, errno, message[:_LONGEST_MESSAGE]
