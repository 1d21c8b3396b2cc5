"""How a desktop is lost."""

from schemas.errors import ToolError


class Nonsense(Exception):
    """The VNC server broke the protocol or a limit. The message says what it sent."""


class DesktopLost(ToolError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f'The desktop was lost: {cause}. After session:close {{"resource": "vm"}}, '
            "the next call opens a new one."
        )
        self.cause = cause
