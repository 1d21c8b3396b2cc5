"""`Backend`, the base of every tool that holds resources."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct

from sandbox.boxes.linux.host_limits import HostLimits
from sandbox.concurrency.background import Background


class Backend:
    """A set of tools named `resource:action`, and the life cycle of what they use.

    All four hooks are optional: the gateway calls only those that a class overrides.
    """

    name: ClassVar[str] = ""
    description: ClassVar[str] = ""
    version: ClassVar[str] = ""

    #: The shape of the resource's `config` section. A mistake there stops the start.
    Settings: ClassVar[type[Struct] | None] = None
    #: The shape of what a caller may pass to `session:open`.
    Options: ClassVar[type[Struct] | None] = None
    #: Whether the tools are of no use, and so listed as unavailable, when boxes can't be made.
    needs_box = False

    # The gateway sets these before `__init__`, which takes no arguments.
    config: dict[str, Any]
    settings: Any
    #: Where relative paths in `config` start.
    config_directory: Path
    #: The folder for what outlives a session (`storage.path`). It may not exist yet.
    storage_directory: Path

    #: Runs long-lived tasks, from before `warmup` until after `shutdown`.
    background: Background
    #: Holds programs that run on the gateway's host to a box's limits. Set before `warmup`.
    host_limits: HostLimits

    async def warmup(self) -> None:
        """Prepare what all sessions share. Raise Unavailable to name what is missing."""

    async def shutdown(self) -> None:
        """Release what `warmup` made. Runs after every session's cleanup."""

    if TYPE_CHECKING:
        # Overrides choose their parameters, which no one signature can say.
        async def initialize(self, *args: Any, **kwargs: Any) -> dict[str, Any]: ...

    else:

        async def initialize(self, worker_id: str, config: dict[str, Any]) -> dict[str, Any]:
            """Make one session's state, at its first call.

            An override may also declare `box`, `emit` and `options`. If it raises or is
            cancelled, `cleanup` is not called: it must release what it had made so far.
            """
            raise NotImplementedError

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        """Release what `initialize` returned. Runs exactly once for each time that it did."""
        raise NotImplementedError
