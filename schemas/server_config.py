"""The `server` section of config.json."""

from typing import Annotated, Literal

from msgspec import Meta

from schemas.section import Count, Seconds, Section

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
