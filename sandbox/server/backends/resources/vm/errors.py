"""How a desktop is lost."""

from sandbox.boxes.errors import BoxLost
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


def raise_if_box_lost(error: BaseException | None) -> None:
    """A stream into a box breaks when the box dies, which is then what the caller must hear."""
    if error and isinstance(error.__cause__, BoxLost):
        raise BoxLost(error.__cause__.cause) from None
