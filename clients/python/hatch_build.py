"""The build hook that packages the repository's gateway/client as `towline`."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeClient(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if not (root / "towline").is_dir():  # an sdist has its own copy
            build_data["force_include"][str(root.parents[1] / "gateway/client")] = "towline"
