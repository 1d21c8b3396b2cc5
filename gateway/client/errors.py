"""What can go wrong with the connection. What goes wrong with a call is in `schemas.errors`."""

from schemas import errors
from schemas.rpc import ErrorBody

_BY_CODE = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, errors.RpcError) and hasattr(kind, "code")
}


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


def error_from(body: ErrorBody) -> errors.RpcError:
    error = _BY_CODE.get(body.code, errors.RpcError)(body.message)
    error.code = body.code
    return error
