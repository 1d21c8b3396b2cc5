"""The `box.limits` section of config.json."""

from typing import Annotated

from msgspec import Meta

from schemas.section import Section


class LimitsConfig(Section, frozen=True):
    """What one box may use. The least values leave room for the supervisor and a shell."""

    memory_mb: Annotated[int, Meta(ge=64, le=2**30)] = 8192
    #: The workspace, the home directory and /tmp together.
    disk_mb: Annotated[int, Meta(ge=1, le=2**30)] = 4096
    #: Threads count too. Linux can have no more than the upper bound.
    processes: Annotated[int, Meta(ge=8, le=2**22)] = 1024
    #: On cgroup v2's scale, where other programs have 100.
    cpu_weight: Annotated[int, Meta(ge=1, le=10_000)] = 100
