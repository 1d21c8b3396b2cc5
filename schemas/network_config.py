"""The `box.network` section of config.json."""

from typing import Literal

from schemas.section import Seconds, Section


class NetworkConfig(Section, frozen=True):
    """Where boxes, the browser and `visit` may connect.

    Attributes:
        mode: `public` opens public addresses and `allow`; `allowlist` opens only `allow`;
            `none` opens nothing.
        allow: Names, `*.wildcards`, addresses and CIDRs, each with an optional `:port`.
        connect_timeout: Seconds to look a name up and connect to it.
        proxy_resolves_names: Give the host's upstream proxy names in place of checked addresses,
            and so trust it to keep boxes out of private networks.
    """

    mode: Literal["none", "public", "allowlist"] = "public"
    allow: tuple[str, ...] = ()
    connect_timeout: Seconds = 15
    proxy_resolves_names: bool = False
