"""Tells which of its limits a Chromium has met."""

from sandbox.boxes.limits import Limits
from sandbox.boxes.supervisor.gauges import count_hits


class LimitReporter:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._reported: dict[str, int] = {}

    def take(self) -> str | None:
        """A sentence that names the limit which has been met since the last call, if any."""
        limits, before = self._limits, self._reported
        self._reported = count_hits(limits.cgroups)
        met = {name for name, hits in self._reported.items() if hits > before.get(name, 0)}
        killed_for, limits.killed_for = limits.killed_for, None
        memory = f"its limit of {limits.memory_mb} MB of memory (box.limits.memory_mb)"
        if limits.eviction:
            return f"The browser was ended, as {limits.eviction}."
        if killed_for == "memory":
            return f"The browser met {memory}, or used the most when the host's memory ran short."
        if "memory" in met:
            return f"The browser met {memory}."
        if "processes" in met:
            return (
                f"The browser met its limit of {limits.processes} processes and threads "
                "(box.limits.processes)."
            )
        return None
