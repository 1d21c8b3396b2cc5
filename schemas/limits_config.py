"""The `box.limits` section of config.json."""

from schemas.section import Count, Section


class LimitsConfig(Section, frozen=True):
    memory_mb: Count = 8192
    disk_mb: Count = 4096
    processes: Count = 1024
    cpu_weight: Count = 100
