"""What a plugin imports."""

from sandbox.boxes.box import Box
from sandbox.context import Emit
from sandbox.owner import Owner
from sandbox.server.backends.base import Backend
from schemas.content import Image
from schemas.errors import InvalidParams, NotPermitted, OverLimit, TimedOut, ToolError, Unavailable

__all__ = [
    "Backend",
    "Box",
    "Emit",
    "Image",
    "InvalidParams",
    "NotPermitted",
    "OverLimit",
    "Owner",
    "TimedOut",
    "ToolError",
    "Unavailable",
]
