"""The Python client: `connect` for asyncio, and `connect_sync` for everything else."""

from gateway.client.errors import ConnectionFailed, ConnectionLost, Refused
from gateway.client.session import Session, connect
from gateway.client.stream import Event, Stream
from gateway.client.sync import SyncSession, SyncStream, connect_sync
from schemas.errors import (
    Cancelled,
    InternalError,
    InvalidParams,
    NotPermitted,
    OverLimit,
    RpcError,
    TimedOut,
    ToolError,
    Unavailable,
    UnknownTool,
)

__all__ = [
    "Cancelled",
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
