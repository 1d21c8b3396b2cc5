"""The `box.network` section of config.json."""

from typing import Literal

from schemas.section import Section


class NetworkConfig(Section):
    mode: Literal["none", "public", "allowlist"] = "public"
    allow: tuple[str, ...] = ()
