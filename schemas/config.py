"""The shape of config.json."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
#: How long a tool may be asked to wait: up to a week.
Timeout = Annotated[float, Meta(gt=0, le=604_800)]


class Section(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A section of config.json. A key that it doesn't declare is a mistake."""


class LimitsConfig(Section, frozen=True):
    """What one box may use. The least values leave room for the supervisor and a shell."""

    memory_mb: Annotated[int, Meta(ge=64, le=2**30)] = 8192
    #: The workspace, the home directory and /tmp together.
    disk_mb: Annotated[int, Meta(ge=1, le=2**30)] = 4096
    #: Threads count too. Linux can have no more than the upper bound.
    processes: Annotated[int, Meta(ge=8, le=2**22)] = 1024
    #: On cgroup v2's scale, where other programs have 100.
    cpu_weight: Annotated[int, Meta(ge=1, le=10_000)] = 100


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


MIB = 1024 * 1024


class TlsConfig(Section, frozen=True):
    certificate: str
    key: str


class LogConfig(Section, frozen=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"


class TokenConfig(Section, frozen=True):
    token: str
    #: Patterns such as `browser:*`. None allows every tool.
    tools: tuple[str, ...] | None = None
    max_sessions: Count | None = None
    admin: bool = False


class ServerConfig(Section, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8765
    token: str = ""
    tokens: dict[str, TokenConfig] = {}
    allowed_origins: tuple[str, ...] = ()
    tls: TlsConfig | None = None
    log: LogConfig = LogConfig()
    audit_log: str | None = None
    #: Whether the audit log also gets what is typed, pasted or given as credentials.
    audit_private_params: bool = False
    #: Addresses or networks whose `X-Forwarded-For` names the client.
    trusted_proxies: tuple[str, ...] = ()
    replica: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]+$", max_length=253)] | None = None

    max_sessions: Count = 10_000
    max_calls_in_flight: Count = 1024
    max_bytes_in_flight: Count = 256 * MIB
    max_unsent_bytes: Annotated[int, Meta(ge=MIB)] = 256 * MIB
    max_batch_size: Count = 1024
    max_frame_bytes: Annotated[int, Meta(ge=1024)] = 16 * MIB
    max_frame_values: Annotated[int, Meta(ge=10_000)] = 1_000_000

    cleanup_timeout: Seconds = 10
    dead_peer_timeout: Annotated[float, Meta(ge=3, le=86_400)] = 60
    drain_timeout: Annotated[float, Meta(ge=0)] = 5
    idle_timeout: Seconds | None = None
    max_lifetime: Seconds | None = None
    max_linger: Annotated[float, Meta(ge=0)] = 300
    replay_buffer_bytes: Annotated[int, Meta(ge=1024)] = 4 * MIB


class Mount(Section, frozen=True):
    """A path of the host that boxes see, at `target` or else at the same path."""

    source: str
    target: str | None = None
    writable: bool = False


class BoxConfig(Section, frozen=True):
    provider: str = "auto"
    network: NetworkConfig = NetworkConfig()
    limits: LimitsConfig = LimitsConfig()
    # Unless it is set, the provider chooses.
    spares: Annotated[int, Meta(ge=0, le=1000)] | None = None
    mounts: tuple[Mount, ...] = ()
    env: dict[str, str] = {}
    # Settings by provider name. Each provider checks its own.
    providers: dict[str, dict[str, Any]] = {}


class ResourceConfig(Section, frozen=True):
    enabled: bool = True
    backend_class: str | None = None
    description: str | None = None
    config: dict[str, Any] = {}


class StorageConfig(Section, frozen=True):
    """The folder that holds boxes' files and whatever outlives a session."""

    #: By default, `towline` in the user's data directory.
    path: str | None = None
    #: Free space that boxes leave to the host. At most a tenth of the disk is kept.
    reserve_mb: Annotated[int, Meta(ge=0)] = 1024


class Config(Section, frozen=True):
    server: ServerConfig = ServerConfig()
    box: BoxConfig = BoxConfig()
    storage: StorageConfig = StorageConfig()
    plugins: tuple[str, ...] = ()
    resources: dict[str, ResourceConfig] = {}
    apis: dict[str, dict[str, Any]] = {}
