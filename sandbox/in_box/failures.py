"""How an exception travels: from a fork to the supervisor, and from there to the gateway."""

from __future__ import annotations

import os

from schemas.errors import InvalidParams, NotPermitted, OverLimit, TimedOut, ToolError, Unavailable

_ENOMEM = 12
LONGEST_MESSAGE = 4000
_NOT_SENT = ". A box has the standard library and `in_box` modules, but no other code or files."


class ForkKilled(ToolError):
    """A fork ended without an answer, as when the box runs out of memory."""


#: The classes that arrive as themselves, by name.
KINDS: dict[str, type[ToolError]] = {
    kind.__name__: kind
    for kind in (InvalidParams, NotPermitted, OverLimit, TimedOut, Unavailable, ForkKilled)
}


def describe(error: BaseException) -> tuple[str, int | None, str]:
    """Return an exception's key in KINDS or "", the kernel's errno if any, and its message."""
    if isinstance(error, MemoryError):
        error = OSError(_ENOMEM, os.strerror(_ENOMEM))
    kind = next((name for name in KINDS if isinstance(error, KINDS[name])), "")
    errno = error.errno if isinstance(error, OSError) else None
    if isinstance(error, OSError) and error.strerror:
        message = error.strerror + (f": {error.filename}" if error.filename else "")
    elif isinstance(error, ImportError) or error.args == ("name '__file__' is not defined",):
        message = f"{error}{_NOT_SENT}"
    elif isinstance(error, (ToolError, OSError, ValueError)):
        message = str(error) or type(error).__name__
    else:  # a mistake in the code, whose text alone may say little: a KeyError's is the key
        message = f"{type(error).__name__}: {error}"
    return kind, errno, message[:LONGEST_MESSAGE]
