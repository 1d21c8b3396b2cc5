"""What a task can tell about the call that it works for."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from schemas.rpc import Id


@dataclass(eq=False)
class Connection:
    """A client's connection to a session. It stays the same one when it is resumed."""

    #: Called once it has ended for good. They must not wait or raise.
    on_close: set[Callable[[], object]] = field(default_factory=set)


class Emit(Protocol):
    """The `emit` that a tool is given. Calling it streams an event to the caller."""

    @property
    def id(self) -> Id:
        """The id of the call."""

    @property
    def connection(self) -> Connection:
        """The connection that the call came on."""

    @property
    def max_frame(self) -> int:
        """The size in bytes, at least 1 MiB, that an event or a result must stay under as JSON."""

    @property
    def for_model(self) -> bool:
        """Whether the tool was called by the name that models are given, such as `file_read`."""

    async def wait_for_room(self) -> None:
        """Wait while the client is behind with the results that it has been sent."""

    async def __call__(self, type: str, data: object) -> None:
        """Send one event, waiting while the client is slow. Does nothing once the call has ended.

        Raises OverLimit if the event can't fit a frame. `stdout` and `stderr` text always can.
        """


current_session_id: ContextVar[str | None] = ContextVar("current_session_id", default=None)
#: The `key` of the owner for whom a box is being made. A spare box has none.
current_owner_key: ContextVar[str] = ContextVar("current_owner_key", default="")
current_call: ContextVar[Emit | None] = ContextVar("current_call", default=None)


async def report_progress(message: str) -> None:
    """Tell whichever call is waiting for this task how the work is going."""
    if emit := current_call.get():
        await emit("progress", {"message": message})
