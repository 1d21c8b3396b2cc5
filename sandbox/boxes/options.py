"""What a session may choose about its box."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from msgspec import Meta
from msgspec.structs import asdict, replace

from sandbox.options import check_options
from schemas.config import LimitsConfig, Mount, SecretsByName, Section
from schemas.errors import InvalidParams, NotPermitted
from schemas.programs import Environment, PathName, UserName

Name = Annotated[str, Meta(min_length=1, max_length=512, pattern=r"^[^\x00-\x1f]*\Z")]


class LimitsOptions(Section, frozen=True):
    """Limits that are no higher than `box.limits`. None keeps the operator's."""

    memory_mb: Annotated[int, Meta(ge=64)] | None = None
    disk_mb: Annotated[int, Meta(ge=1)] | None = None
    processes: Annotated[int, Meta(ge=8)] | None = None
    cpu_weight: Annotated[int, Meta(ge=1)] | None = None


class NetworkOptions(Section, frozen=True):
    """A policy that opens no more than `box.network`. None keeps the operator's."""

    mode: Literal["none", "public", "allowlist"] | None = None
    allow: tuple[str, ...] | None = None


class BoxOptions(Section, frozen=True):
    """A session's choices for its box. None leaves one to the operator, or to the image."""

    image: Name | None = None
    checkpoint: Name | None = None
    #: The name of a stored workspace.
    workspace: Name | None = None
    env: Environment | None = None
    #: Where programs and relative paths start.
    cwd: PathName | None = None
    user: UserName | None = None
    limits: LimitsOptions | None = None
    network: NetworkOptions | None = None
    #: Which of the named entries in `box.mounts` it gets.
    mounts: Annotated[tuple[Name, ...], Meta(max_length=256)] | None = None

    @classmethod
    def parse(cls, options: dict[str, Any]) -> Self:
        """Check a caller's options. Raises InvalidParams."""
        parsed: Self = check_options("box", cls, options)
        return parsed

    @property
    def chosen(self) -> dict[str, Any]:
        """The options that are set, by name. An empty `env` or `mounts` chooses nothing."""
        return {name: value for name in self.__struct_fields__ if (value := getattr(self, name))}

    def merge(self, later: "BoxOptions") -> Self:
        """Add later choices to these. Raises InvalidParams if one contradicts an earlier one."""
        earlier = self.chosen
        for name, value in later.chosen.items():
            if earlier.get(name, value) != value:
                raise InvalidParams(f"This session was opened with another `{name}` for its box.")
        return replace(self, **later.chosen)

    def limits_within(self, most: LimitsConfig) -> LimitsConfig:
        """The box's limits, given the operator's. Raises NotPermitted if one is higher."""
        if self.limits is None:
            return most
        wanted = {name: value for name, value in asdict(self.limits).items() if value}
        for name, value in wanted.items():
            if value > (ceiling := getattr(most, name)):
                raise NotPermitted(f"`limits.{name}` may be {ceiling} at most (box.limits.{name}).")
        return replace(most, **wanted)

    def mounts_among(self, offered: Sequence[Mount]) -> list[Mount]:
        """The box's mounts, given the operator's. Raises NotPermitted at an unknown name."""
        wanted = self.mounts or ()
        names = dict.fromkeys(mount.name for mount in offered if mount.name)
        for name in wanted:
            if name not in names:
                raise NotPermitted(
                    f"box.mounts has nothing named {name!r}. It has: {', '.join(names) or 'none'}."
                )
        return [mount for mount in offered if mount.name in (None, *wanted)]


class OpeningOptions(BoxOptions, frozen=True):
    """What `session:open` takes: the options, and secrets, which must be stored nowhere."""

    secrets: SecretsByName | None = None

    def without_secrets(self) -> BoxOptions:
        return BoxOptions(**{name: getattr(self, name) for name in BoxOptions.__struct_fields__})


NO_OPTIONS = BoxOptions()
#: Those that the URL of a socket may carry. A URL gets logged, so `env` is not among them.
QUERY_OPTIONS = ("image", "checkpoint", "workspace", "cwd", "user")
