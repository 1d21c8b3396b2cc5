"""The shape of config.json."""

from typing import Annotated, Any

from msgspec import Meta

from schemas.limits_config import LimitsConfig
from schemas.network_config import NetworkConfig
from schemas.section import Section
from schemas.server_config import ServerConfig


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
