"""What every provider implements: making a place for a box, with a stream to its supervisor."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from socket import socket
from typing import Any, ClassVar, Self

from anyio.abc import ByteStream
from msgspec import Struct
from msgspec.structs import replace

from sandbox.boxes.images.names import matches
from sandbox.boxes.limits import Limits
from sandbox.boxes.link import Link
from sandbox.boxes.linux.host_limits import HostLimits
from sandbox.boxes.network.capture import Capture
from sandbox.boxes.options import BoxOptions
from sandbox.concurrency.background import Background
from sandbox.config import ConfigFile
from schemas.config import Section
from schemas.errors import NotPermitted


async def _no_error() -> str:
    return ""


@dataclass(kw_only=True)
class Place:
    """Where one box runs: a jail, a container, a pod or a machine."""

    #: The stdin and stdout of `bundle.SUPERVISOR_ARGV`, which is best run as process 1.
    stream: ByteStream | socket
    #: The modules of a supervisor that runs already, and so is sent no bundle.
    loaded: frozenset[str] = frozenset()
    workspace: str = "/workspace"
    home: str = "/home/agent"
    #: A new directory for the supervisor to make, and to delete when the stream ends.
    scratch: str | None = None
    #: Files for the supervisor to write, by path.
    files: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    #: The image's USER and WORKDIR, which a session's `user` and `cwd` replace. Only a supervisor
    #: that is root in its box, with the capabilities to set ids, can act as another user.
    user: str | None = None
    cwd: str | None = None
    #: The id of its image, if the provider can tell.
    image: str | None = None
    #: Commands that stand in for programs which the image lacks, by the programs' names.
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    #: A seccomp filter for the supervisor to load, if the provider can't.
    seccomp_filter: bytes = b""
    #: The directory on the gateway's host that gets all that the box writes, if there is one.
    changes: Path | None = None
    #: Whether that is the top layer of an overlay, and not the box's whole root.
    is_overlay: bool = False
    #: If it starts with an image's files and has no `changes`: the mount points of its own disk.
    own_mounts: Sequence[str] | None = None
    #: What the provider enforces here, so that a call which meets a limit can name it.
    limits: Limits = field(default_factory=Limits)
    #: Says why the supervisor never answered: usually what was printed on stderr.
    startup_error: Callable[[], Awaitable[str]] = _no_error
    #: Runs once the supervisor has answered. It is cancelled before the place is destroyed.
    monitor: Callable[[], Awaitable[None]] | None = None
    #: Sets its network up for programs that ignore the proxy, if it is on the gateway's host.
    capture: Capture | None = None
    #: The channels to the supervisor. Set before `monitor` runs.
    link: Link = field(init=False)

    @classmethod
    def unconfined(
        cls, stream: ByteStream | socket, scratch: str, startup_error: Callable[[], Awaitable[str]]
    ) -> Self:
        """A place that is no more than a new directory, from `new_scratch_path`."""
        return cls(
            stream=stream,
            scratch=scratch,
            workspace=f"{scratch}/workspace",
            home=f"{scratch}/home",
            env={"TMPDIR": f"{scratch}/tmp"},
            startup_error=startup_error,
        )


class Provider(ABC):
    """One way to run boxes. A gateway has one instance, which opens a `Place` for each box."""

    #: The shape of `box.providers.NAME`.
    Settings: ClassVar[type[Struct]] = Section
    #: The fields of `BoxOptions` that `open` acts on. The manager sees to some others itself,
    #: and refuses the rest.
    supported_options: ClassVar[frozenset[str]] = frozenset()
    #: Whether a box is quick enough to make one at start, as proof that the provider works.
    try_at_start: ClassVar[bool] = False
    #: How many boxes to keep ready, from the first one on, if `box.spares` doesn't say.
    default_spares: ClassVar[int] = 0
    #: For providers whose boxes run on the gateway's own host. Set before `prepare`.
    host_limits: HostLimits
    #: What to put before a command on this host, to give it rights over the files of boxes.
    file_rights: Sequence[str] = ()
    #: How the names of overlayfs's attributes begin, in the layers that `open_layers` takes.
    overlay_prefix = ""

    def __init__(self, name: str, file: ConfigFile) -> None:
        """Read the settings, and raise ConfigError at a mistake. Slow work belongs in `prepare`."""
        self.name = name
        self.file = file
        self.config = file.config.box
        #: The storage folder. `prepare` may choose another.
        self.storage = file.storage_directory
        self.settings: Any = file.convert(
            self.config.providers.get(name, {}), self.Settings, ("box", "providers", name)
        )

    @property
    def default_image(self) -> str | None:
        """The image of a session that names none, if sessions may name one."""
        return self.settings.image if "image" in self.supported_options else None

    async def prepare(self, background: Background) -> None:  # noqa: B027 (optional)
        """Check the host and sweep up after dead gateways. Unavailable says what to fix."""

    async def aclose(self) -> None:  # noqa: B027 (optional)
        """Release what `prepare` made, if it ran. Every place is gone by now."""

    def describe(self) -> list[str]:
        """What `towline doctor` should say of this provider, once it is prepared."""
        return []

    async def fingerprint(self) -> object:
        """A value that changes when a new box would differ from one made earlier."""
        return None

    @abstractmethod
    def open(self, options: BoxOptions) -> AbstractAsyncContextManager[Place]:
        """Make a place. Raise a ToolError if that fails; `report_progress` if it is slow.

        The block usually ends by cancellation, so shield the teardown, under a deadline.
        """

    def reopen(
        self, options: BoxOptions, image_id: str | None
    ) -> AbstractAsyncContextManager[Place]:
        """Like `open`, on the image that an earlier place had, though its name may have moved."""
        return self.open(replace(options, image=image_id or options.image))

    async def layers_problem(self) -> str | None:
        """Why `open_layers` can't be used, if so. Checkpoints are then archives."""
        return f"They need the bubblewrap provider, and boxes come from {self.name}."

    def open_layers(
        self, lowers: Sequence[Path], top: Path | None, options: BoxOptions
    ) -> AbstractAsyncContextManager[Place]:
        """Like `open`, on layers that lie over the image. An `image` of "" asks for no image.

        Args:
            lowers: The topmost first.
            top: A directory that keeps the box's own changes after it has ended.
        """
        raise NotImplementedError


_IMAGES_LISTED = 20


def chosen_image(wanted: str | None, default: str, others: Sequence[str], provider: str) -> str:
    """The image for a session that asked for `wanted`. Raises NotPermitted if it isn't allowed."""
    if not wanted or wanted == default or wanted in others or matches(wanted, others):
        return wanted or default
    offered = list(dict.fromkeys((default, *others)))
    choices = ", ".join(offered[:_IMAGES_LISTED]) + (", …" if len(offered) > _IMAGES_LISTED else "")
    raise NotPermitted(
        f"The image {wanted[:200]!r} is not in box.providers.{provider}.images. "
        f"Choose from: {choices}."
    )
