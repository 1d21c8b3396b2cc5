"""The client's errors. A test keeps the codes in step with the server's `schemas.errors`."""


class RpcError(Exception):
    """A call failed. The message says what was wrong and what to do about it."""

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


class ConnectionFailed(ConnectionError):
    """No session could be opened."""


class Refused(ConnectionFailed):
    """The gateway answered with this HTTP `status` instead of a session."""

    def __init__(self, message: str, status: int, retry_after: float | None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class ConnectionLost(ConnectionError):
    """The session has ended. A call that was in flight may or may not have run."""


_BY_CODE = {kind.code: kind for kind in RpcError.__subclasses__() + ToolError.__subclasses__()}


def error_from(code: int, message: str) -> RpcError:
    error = _BY_CODE.get(code, RpcError)(message)
    error.code = code
    return error
