"""The Python client: `connect` for asyncio, and `connect_sync` for everything else."""

from .calls import Event, Stream
from .errors import (
    Cancelled,
    ConnectionFailed,
    ConnectionLost,
    InternalError,
    InvalidParams,
    NotPermitted,
    OverLimit,
    Refused,
    RpcError,
    TimedOut,
    ToolError,
    Unavailable,
    UnknownTool,
)
from .programs import Completed
from .session import Session, connect
from .sync import SyncSession, SyncStream, connect_sync

__all__ = [
    "Cancelled",
    "Completed",
    "ConnectionFailed",
    "ConnectionLost",
    "Event",
    "InternalError",
    "InvalidParams",
    "NotPermitted",
    "OverLimit",
    "Refused",
    "RpcError",
    "Session",
    "Stream",
    "SyncSession",
    "SyncStream",
    "TimedOut",
    "ToolError",
    "Unavailable",
    "UnknownTool",
    "connect",
    "connect_sync",
]
