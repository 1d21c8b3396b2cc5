"""What code that runs inside a box imports. docs/in-box.md explains how to write such code.

It runs on Python 3.8 or later with the standard library alone. The built-in code imports little of
that: `json`, `re`, `typing` or `asyncio` would each add milliseconds and megabytes to a session.
The gateway imports it too, to call it by reference, so importing it must do nothing else.
"""

from schemas.errors import InvalidParams, NotPermitted, OverLimit, TimedOut, ToolError, Unavailable

from .channel import Channel
from .children import SYSTEM_PATH, Child
from .forked import run_in_fork
from .loop import wait
from .server import serve
from .wire import DATA, MESSAGE, ON_GATEWAY, SIDE, STDERR, Record

__all__ = [
    "DATA",
    "MESSAGE",
    "ON_GATEWAY",
    "SIDE",
    "STDERR",
    "SYSTEM_PATH",
    "Channel",
    "Child",
    "InvalidParams",
    "NotPermitted",
    "OverLimit",
    "Record",
    "TimedOut",
    "ToolError",
    "Unavailable",
    "run_in_fork",
    "serve",
    "wait",
]
