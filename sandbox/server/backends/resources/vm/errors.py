"""The errors of a desktop's connections."""

from sandbox.server.backends import BoxLost, ToolError


class ProtocolError(Exception):
    """The VNC server broke the protocol or a limit. The message says what it sent."""


class DesktopLost(ToolError):
    """The desktop's VNC server or helper has gone, or has broken its protocol."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f'The desktop was lost: {cause}. After session:close {{"resource": "vm"}}, '
            "the next call opens a new one."
        )
        self.cause = cause


def raise_if_box_lost(error: BaseException | None) -> None:
    """Raise BoxLost if that is why a stream broke, since reopening the desktop would not help."""
    if error and isinstance(error.__cause__, BoxLost):
        raise BoxLost(error.__cause__.cause) from None
