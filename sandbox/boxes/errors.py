"""How work in a box can fail. Both are ToolErrors, so a tool may let them reach its caller."""

from schemas.errors import ToolError


class BoxLost(ToolError):
    """The box has gone, or has stopped making sense."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The session's box was lost: {cause}. session:reset gives a new one.")
        self.cause = cause


class BoxError(ToolError):
    """A function failed inside the box. `errno` is set if the box's kernel said no."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno
