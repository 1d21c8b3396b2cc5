"""The shape of config.json."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MIB = 1024 * 1024

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
#: How long a tool may be asked to wait: up to a week.
Timeout = Annotated[float, Meta(gt=0, le=604_800)]
WildcardUrl = Annotated[str, Meta(pattern=r"^https?://\*(\.[a-z0-9-]+)+(:[0-9]+)?$")]


class Section(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A section of config.json. A key that it doesn't declare is a mistake."""


class LimitsConfig(Section, frozen=True):
    """What one box may use. The least values leave room for the supervisor and a shell."""

    #: MiB, for all of its processes together.
    memory_mb: Annotated[int, Meta(ge=64, le=2**30)] = 8192
    #: MiB, for the workspace, the home directory and /tmp together.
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


class TlsConfig(Section, frozen=True):
    """Paths of a PEM certificate chain and of its unencrypted key."""

    certificate: str
    key: str


class LogConfig(Section, frozen=True):
    """The log on stderr. `debug` adds a line for each call, and `json` is one object a line."""

    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"


class Secret(Section, frozen=True):
    """A value that a box's requests to some hosts get, and that the box itself never does."""

    #: It goes into a header. Blanking a shorter one out of responses would garble them.
    value: Annotated[str, Meta(max_length=16_384, pattern=r"^\s*[!-~][ -~]{6,}[!-~]\s*\Z")]
    #: Names, `*.wildcards` and addresses, each with an optional `:port`.
    hosts: Annotated[tuple[str, ...], Meta(min_length=1, max_length=64)]

    def __repr__(self) -> str:
        return f"Secret(hosts={self.hosts})"


#: By the name of the variable that holds each one's placeholder.
SecretsByName = dict[Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,127}\Z")], Secret]


class TokenConfig(Section, frozen=True):
    """A named token, and what its sessions may do."""

    token: str
    #: Patterns such as `browser:*`. None allows every tool.
    tools: tuple[str, ...] | None = None
    #: Sessions open at once. None leaves only the server's limit.
    max_sessions: Count | None = None
    #: Whether it may list and join other tokens' sessions.
    admin: bool = False
    #: What its sessions and its tickets' get, beside `box.secrets`.
    secrets: SecretsByName = {}


class ServerConfig(Section, frozen=True):
    """Where the gateway listens, whom it admits, and its limits."""

    host: str = "127.0.0.1"
    #: 0 picks a free one.
    port: Annotated[int, Meta(ge=0, le=65535)] = 8765
    #: The main token. If empty, it is TOWLINE_TOKEN, or else generated at start.
    token: str = ""
    #: Further tokens, by name.
    tokens: dict[str, TokenConfig] = {}
    #: Web pages that may connect, beside loopback ones and the gateway's own. `*` allows any.
    allowed_origins: tuple[str, ...] = ()
    #: The address of previews, with `*` for a preview's name. None is a name under `localhost`.
    preview_url: WildcardUrl | None = None
    tls: TlsConfig | None = None
    log: LogConfig = LogConfig()
    #: The path of a file that records every call. None keeps no record.
    audit_log: str | None = None
    #: Whether the audit log also gets what is typed, pasted or given as credentials.
    audit_private_params: bool = False
    #: Addresses or networks whose `X-Forwarded-For` names the client.
    trusted_proxies: tuple[str, ...] = ()
    #: This gateway's name among several behind one router.
    replica: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]+$", max_length=253)] | None = None

    #: Sessions open at once, lingering ones included.
    max_sessions: Count = 10_000
    #: Unanswered calls on one socket, and the size of their requests.
    max_calls_in_flight: Count = 1024
    max_bytes_in_flight: Count = 256 * MIB
    #: Results and events that wait for one slow socket.
    max_unsent_bytes: Annotated[int, Meta(ge=MIB)] = 256 * MIB
    #: Requests in one batch.
    max_batch_size: Count = 1024
    #: The size of an incoming frame, and how many JSON values it may hold.
    max_frame_bytes: Annotated[int, Meta(ge=1024)] = 16 * MIB
    max_frame_values: Annotated[int, Meta(ge=10_000)] = 1_000_000

    #: Seconds for each of a backend's `cleanup` and `shutdown`.
    cleanup_timeout: Seconds = 10
    #: Seconds of silence from a client's kernel before its socket is dropped.
    dead_peer_timeout: Annotated[float, Meta(ge=3, le=86_400)] = 60
    #: Seconds that running calls get after SIGTERM. 0 stops at once.
    drain_timeout: Annotated[float, Meta(ge=0)] = 5
    #: Seconds without a call after which a session ends. None is no limit.
    idle_timeout: Seconds | None = None
    #: Seconds that a session at /mcp outlives its last request, as its host can leave unnoticed.
    mcp_idle_timeout: Seconds = 1800
    #: Seconds after which a session ends, however busy. None is no limit.
    max_lifetime: Seconds | None = None
    #: The most seconds that a session may wait to be resumed. 0 turns resuming off.
    max_linger: Annotated[float, Meta(ge=0)] = 300
    #: Outgoing frames kept for each session that can be resumed.
    replay_buffer_bytes: Annotated[int, Meta(ge=1024)] = 4 * MIB


class Mount(Section, frozen=True):
    """A path of the host that boxes see, at `target` or else at the same path."""

    source: str
    target: str | None = None
    writable: bool = False
    #: Under a root gateway, whether a bubblewrap box's user owns there what root owns on the host.
    map_root: bool = False
    #: If it has one, only sessions that list it in their `mounts` get it.
    name: Annotated[str, Meta(min_length=1)] | None = None


class BoxConfig(Section, frozen=True):
    """Where each session's box runs, and what it is given."""

    #: `auto` takes bubblewrap, else Docker, and never runs unconfined.
    provider: str = "auto"
    network: NetworkConfig = NetworkConfig()
    limits: LimitsConfig = LimitsConfig()
    #: Unused boxes kept ready. None lets the provider choose.
    spares: Annotated[int, Meta(ge=0, le=1000)] | None = None
    mounts: tuple[Mount, ...] = ()
    #: Environment variables for every program in a box.
    env: dict[str, str] = {}
    #: What every session gets.
    secrets: SecretsByName = {}
    #: Where programs and relative paths start. By default, the image's WORKDIR or /workspace.
    cwd: Annotated[str, Meta(pattern=r"^/[^\x00]*\Z")] | None = None
    #: Settings by provider name. Each provider checks its own.
    providers: dict[str, dict[str, Any]] = {}


class ResourceConfig(Section, frozen=True):
    """One backend. It checks its own `config`."""

    enabled: bool = True
    #: The dotted path of a Backend. None takes the built-in one of this name.
    backend_class: str | None = None
    description: str | None = None
    config: dict[str, Any] = {}
    #: An MCP server to serve the tools of, in place of `backend_class` and `config`.
    mcp: dict[str, Any] | None = None


class StorageConfig(Section, frozen=True):
    """The folder that holds boxes' files and whatever outlives a session."""

    #: By default, `towline` in the user's data directory.
    path: str | None = None
    #: MiB of free space that boxes leave to the host. At most a tenth of the disk is kept.
    reserve_mb: Annotated[int, Meta(ge=0)] = 1024
    #: MiB of checkpoints and workspaces that each owner may have.
    max_owner_mb: Count = 51_200
    #: The same for all the owners under one token. None is ten times `max_owner_mb`.
    max_token_mb: Count | None = None


class HistoryConfig(Section, frozen=True):
    """What is kept of sessions' calls, in memory and on disk."""

    #: The ended calls that a session keeps in memory, and as many again of sockets that joined it.
    max_calls: Annotated[int, Meta(ge=0)] = 1000
    #: MiB of memory, for one session and for all together.
    session_mb: Count = 16
    total_mb: Count = 256
    #: Whether to keep what a session's own socket types. A joined socket's is never kept.
    keep_secret_input: bool = False
    #: Whether every session is also written to the storage folder.
    record: bool = False
    #: MiB of recordings for each token.
    quota_mb: Count = 10_240


class Config(Section, frozen=True):
    """The whole file."""

    server: ServerConfig = ServerConfig()
    box: BoxConfig = BoxConfig()
    storage: StorageConfig = StorageConfig()
    history: HistoryConfig = HistoryConfig()
    #: Modules to import at start, for the tools that they register.
    plugins: tuple[str, ...] = ()
    #: Backends, by the prefix of their tools.
    resources: dict[str, ResourceConfig] = {}
    #: Settings of API tools, by config key.
    apis: dict[str, dict[str, Any]] = {}
