"""Every error that a caller can be answered with, and its JSON-RPC code.

RpcError
├── ParseError, InvalidRequest, UnknownTool, InternalError, Cancelled
└── ToolError                 what a tool raises; its message reaches the caller
    └── InvalidParams, TimedOut, Unavailable, OverLimit, NotPermitted
"""


class RpcError(Exception):
    """An error whose message says what was wrong and what to do about it."""

    code: int


class ParseError(RpcError):
    """The frame is not JSON."""

    code = -32700


class InvalidRequest(RpcError):
    """The frame is JSON, but not a JSON-RPC request."""

    code = -32600


class UnknownTool(RpcError):
    """No tool has that name."""

    code = -32601


class InternalError(RpcError):
    """A bug. The details are in the gateway's log."""

    code = -32603


class Cancelled(RpcError):
    """The call was cancelled."""

    code = -32800


class ToolError(RpcError):
    """The tool failed."""

    code = -32001


class InvalidParams(ToolError):
    """A parameter is missing, unknown or wrong."""

    code = -32602


class TimedOut(ToolError):
    """The call ran out of time."""

    code = -32002


class Unavailable(ToolError):
    """Something must be installed or set first."""

    code = -32003


class OverLimit(ToolError):
    """A documented limit was reached."""

    code = -32004


class NotPermitted(ToolError):
    """The operator's policy forbids it."""

    code = -32005


class ConfigError(Exception):
    """A mistake in the configuration or in a plugin. It stops the start."""
