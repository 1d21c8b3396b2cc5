"""`Backend`, the base of every tool that holds resources."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from msgspec import Struct

from sandbox.boxes.box import Box
from sandbox.boxes.linux.host_limits import HostLimits
from sandbox.concurrency.background import Background
from sandbox.server.core.decorators import ToolMark, Traits
from sandbox.server.core.json_schema import find_mistake
from schemas.errors import ConfigError, ToolError

if TYPE_CHECKING:
    from sandbox.server.core.backend_host import BackendHost


class Backend:
    """A set of tools named `resource:action`, and the life cycle of what they use.

    All hooks are optional: the gateway calls only those that a class overrides.
    """

    name: ClassVar[str] = ""
    #: Shown by `tools:list`, with `version`. The resource's own `description` replaces it.
    description = ""
    version: ClassVar[str] = ""

    #: The shape of the resource's `config` section. A mistake there stops the start.
    Settings: ClassVar[type[Struct] | None] = None
    #: The shape of what a caller may pass to `session:open`.
    Options: ClassVar[type[Struct] | None] = None
    #: Whether the tools are of no use, and so listed as unavailable, when boxes can't be made.
    needs_box = False
    #: Whether `restore` runs before a fork's first call to any tool, and not only to its own.
    restores_first = False

    # The gateway sets these before `__init__`, which takes no arguments.
    config: dict[str, Any]
    settings: Any
    #: Where relative paths in `config` start.
    config_directory: Path
    #: The folder for what outlives a session (`storage.path`). It may not exist yet.
    storage_directory: Path
    #: The free space to leave on that folder's disk (`storage.reserve_mb`).
    storage_reserve_mb: int
    _backend_host: "BackendHost"

    #: Runs long-lived tasks, from before `warmup` until after `shutdown`.
    background: Background
    #: Holds programs that run on the gateway's host to a box's limits. Set before `warmup`.
    host_limits: HostLimits
    #: Gives a box of no session's, for an `async with` block. Set before `warmup`.
    temporary_box: Callable[[], AbstractAsyncContextManager[Box]]

    async def add_tool(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        input_schema: dict[str, Any] | None = None,
        description: str | None = None,
        concurrent: bool = False,
        **traits: Unpack[Traits],
    ) -> None:
        """Serve one more tool, during `warmup` or later. A bad name or schema raises ConfigError.

        Args:
            name: The backend's name, a colon and the action.
            function: With `input_schema`, its first parameter gets the caller's arguments as one
                dict. Without, it is read as a `@tool` method is.
            input_schema: A JSON Schema of an object, which arguments are checked against.
            description: The default is the function's docstring.
            concurrent: As for `@tool`, and so are the traits.
        """
        if input_schema is not None:
            if input_schema.get("type") != "object":
                raise ConfigError(f'The schema of {name} must have "type": "object"')
            try:
                mistake = await find_mistake(input_schema)
            except ToolError as error:
                mistake = str(error)
            if mistake:
                raise ConfigError(f"The schema of {name} is invalid: {mistake}")
        mark = ToolMark(name, concurrent, traits)
        self._backend_host.add_tool(mark, function, input_schema, description)

    def remove_tool(self, name: str) -> None:
        """Stop serving one of this backend's tools, if it exists. Running calls carry on."""
        self._backend_host.remove_tool(name)

    async def warmup(self) -> None:
        """Prepare what all sessions share. Raise Unavailable to name what is missing."""

    async def prepare_box(self, box: Box) -> None:
        """Get a spare box ready, before any session has it. A box made on demand skips this."""

    async def shutdown(self) -> None:
        """Release what `warmup` made. Runs after every session's cleanup."""

    if TYPE_CHECKING:
        # Overrides choose their parameters, which no one signature can say.
        async def initialize(self, *args: Any, **kwargs: Any) -> dict[str, Any]: ...
        async def checkpoint(self, *args: Any, **kwargs: Any) -> Any: ...
        async def restore(self, *args: Any, **kwargs: Any) -> None: ...

    else:

        async def initialize(self, worker_id: str, config: dict[str, Any]) -> dict[str, Any]:
            """Make one session's state, at its first call.

            An override may also declare `box`, `emit`, `options` and `session_owner`. If it
            raises or is cancelled, `cleanup` is not called: it must release what it had made.
            """
            raise NotImplementedError

        async def checkpoint(self, worker_id: str, session_info: dict[str, Any]) -> Any:
            """Return what a checkpoint is to keep of a session, or None. It must change nothing.

            An override may also declare `box`, and `not_saved`, a list to which it adds a few
            words for each thing that won't come back.
            """
            raise NotImplementedError

        async def restore(self, worker_id: str, session_info: dict[str, Any], state: Any) -> None:
            """Put what `checkpoint` returned into a `session_info` that `initialize` has just made.

            `state` is converted to its annotation, if it has one. An override may declare `box`.
            """
            raise NotImplementedError

    async def cleanup(self, worker_id: str, session_info: dict[str, Any]) -> None:
        """Release what `initialize` returned. Runs exactly once for each time that it did."""
        raise NotImplementedError
