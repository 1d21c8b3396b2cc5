"""What an engine can do. It accepts limits that it can't enforce, and discards them."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Support:
    """Which limits an engine enforces, and how it maps users."""

    memory: bool
    processes: bool
    cpu_weight: bool
    #: Whether its storage has a quota, if it was mounted for that. Only a trial can tell.
    may_have_quota: bool
    #: Whether a container's root is the ordinary user who runs the engine.
    is_rootless: bool = False

    @classmethod
    def from_info(cls, info: dict[str, Any]) -> Self:
        """Read the answer to GET /info."""
        # A rootless engine that has no cgroups may still list the host's controllers.
        has_cgroups = info.get("CgroupDriver") != "none"
        storage = dict(info.get("DriverStatus") or ())
        return cls(
            memory=has_cgroups and bool(info.get("MemoryLimit")),
            processes=has_cgroups and bool(info.get("PidsLimit")),
            cpu_weight=has_cgroups and bool(info.get("CPUShares")),
            may_have_quota=storage.get("Backing Filesystem") == "xfs",
            is_rootless="name=rootless" in (info.get("SecurityOptions") or ()),
        )
