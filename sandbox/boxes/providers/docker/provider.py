"""The Docker provider: a container for each box."""

import logging
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import anyio
import msgspec
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec.structs import replace

from sandbox.boxes.bundle import SUPERVISOR_ARGV, python_command
from sandbox.boxes.disk.enforcement import DiskRules
from sandbox.boxes.environment import CONTAINER_ENV
from sandbox.boxes.limits import Limits, tmpfs_mb
from sandbox.boxes.linux.jail import SHARED_MEMORY_SHARE
from sandbox.boxes.linux.seccomp import Filters, compile_filter
from sandbox.boxes.options import BoxOptions
from sandbox.boxes.providers.base import Place, Provider, chosen_image
from sandbox.boxes.providers.docker.disk import ContainerDisk, EngineDisks
from sandbox.boxes.providers.docker.image_plan import (
    DIRECTORIES,
    Findings,
    ImagePlan,
    directories_to_add,
)
from sandbox.boxes.providers.docker.in_box import probe
from sandbox.boxes.providers.mounts import local_mounts, paths_in_box, secret_files
from sandbox.concurrency.background import Background, import_off_loop
from sandbox.config import ConfigFile
from schemas.config import MIB, LimitsConfig, Mount, Seconds, Section
from schemas.errors import NotPermitted, Unavailable

if TYPE_CHECKING:
    from sandbox.boxes.providers.docker.engine import Engine

logger = logging.getLogger(__name__)

_NOBODY = 65534
_UNLIMITED = -1
_LONGEST_FINDINGS = 4096


class DockerSettings(Section, frozen=True):
    #: The engine's address. By default, the one that the `docker` command would use.
    url: str | None = None
    image: str = "python:3.13-slim"
    #: Other images that a session may choose.
    images: tuple[str, ...] = ()
    user: str | None = None
    capabilities: tuple[str, ...] = ()
    runtime: str | None = None
    disk_check_interval: Seconds = 10


class DockerProvider(Provider):
    Settings = DockerSettings
    supported_options = frozenset({"image", "user", "limits", "mounts"})

    settings: DockerSettings
    _engine: "Engine"
    _filters = Filters()

    def __init__(self, name: str, file: ConfigFile) -> None:
        super().__init__(name, file)
        self._mounts = local_mounts(file)
        self._secret_files = {mount: secret_files(file, [mount]) for mount in self._mounts}
        self._shown_storage = {
            mount: paths_in_box([self.storage], [mount]) for mount in self._mounts
        }
        self._writes_to_host = any(mount.writable for mount in self._mounts)
        self._fetching: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        #: By the image's id, and the user and mounts that a session chose.
        self._plans: dict[tuple[str, str | None, tuple[Mount, ...]], ImagePlan] = {}
        self._disks = EngineDisks(
            reserve=file.config.storage.reserve_mb * MIB,
            longest_unmeasured=self.settings.disk_check_interval,
        )

    async def prepare(self, background: Background) -> None:
        await import_off_loop(f"{__package__}.engine")
        from sandbox.boxes.providers.docker.engine import Engine

        self._engine = await anyio.to_thread.run_sync(Engine, self.settings.url)
        await self._engine.sweep()
        if any(self._shown_storage.values()):  # only what exists can be covered
            await anyio.Path(self.storage).mkdir(parents=True, exist_ok=True)
        if self._writes_to_host and sys.platform == "linux":  # only there is libseccomp
            refusing = partial(compile_filter, max_allocation=None, set_id="refuse")
            self._filters = Filters(refusing=await anyio.to_thread.run_sync(refusing))
        if warning := self._unenforced_limits():
            logger.warning("%s", warning)

    async def aclose(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()

    def describe(self) -> list[str]:
        limits, support = self.config.limits, self._engine.support
        facts = [
            f"Docker {self._engine.version}",
            f"boxes start from {self.settings.image}",
            f"memory: {limits.memory_mb} MB"
            + (", by the engine" if support.memory else " for each process, by rlimit"),
            f"processes: {limits.processes}, by the engine"
            if support.processes
            else "processes: not limited",
            f"CPU share: weight {limits.cpu_weight}, by the engine"
            if support.cpu_weight
            else "CPU share: not limited",
            f"disk: {limits.disk_mb} MB, by periodic checks"
            + (", and by quota if XFS is mounted with pquota" if support.may_have_quota else ""),
        ]
        return [*facts, *filter(None, [self._unenforced_limits()])]

    def _unenforced_limits(self) -> str | None:
        support = self._engine.support
        names = {
            "memory_mb": support.memory,
            "processes": support.processes,
            "cpu_weight": support.cpu_weight,
        }
        if all(names.values()):
            return None
        return (
            f"This Docker engine can't enforce {', '.join(n for n in names if not names[n])} of "
            "box.limits, for lack of cgroup controllers. A rootless engine needs cgroup v2, with "
            "those controllers delegated by systemd."
        )

    def open(self, options: BoxOptions) -> AbstractAsyncContextManager[Place]:
        return self.reopen(options, None)

    @asynccontextmanager
    async def reopen(self, options: BoxOptions, image_id: str | None) -> AsyncIterator[Place]:
        name = chosen_image(options.image, self.settings.image, self.settings.images, self.name)
        if options.user and (self.settings.user or self._writes_to_host):
            cause = "box.providers.docker.user" if self.settings.user else "a writable mount"
            raise NotPermitted(f"A session can't choose its `user` here, as {cause} sets it.")
        wanted, support = options.limits_within(self.config.limits), self._engine.support
        if image_id and await self._engine.image_id(image_id):
            name = image_id
        image, plan = await self._fetch(name, options)
        host_options = self._host_options(options, with_quota=plan.has_quota)
        async with self._engine.create(image, self._options(options), host_options) as container:
            if plan.directories:
                await self._engine.unpack(container, plan.directories)
            async with self._engine.start(container) as attachment:
                limits = Limits(
                    memory_mb=wanted.memory_mb,
                    processes=wanted.processes if support.processes else None,
                    disk_mb=wanted.disk_mb,
                    own_cgroup=support.memory,
                )
                place = Place(
                    stream=attachment,
                    env=CONTAINER_ENV,
                    image=image,
                    own_mounts=list({*plan.volumes} - {*plan.mounted}),
                    seccomp_filter=self._filters.for_box(options.mounts_among(self._mounts)),
                    limits=limits,
                    startup_error=attachment.stderr.text,
                )
                measure_layer = partial(self._engine.bytes_written, container)
                disk = ContainerDisk(
                    self._disks,
                    self._disk_rules(wanted),
                    plan,
                    place,
                    measure_layer,
                    attachment.end,
                )
                limits.checked_disk, place.monitor = disk, disk.watch
                yield place

    async def _fetch(self, name: str, options: BoxOptions) -> tuple[str, ImagePlan]:
        """Return an image's id, pulling it if need be, and how to start a box from it."""
        async with self._fetching[name]:
            image = await self._engine.image_id(name) or await self._engine.pull(name)
            key = image, options.user, tuple(options.mounts_among(self._mounts))
            if key not in self._plans:
                self._plans[key] = await self._plan(image, replace(options, limits=None))
        return image, self._plans[key]

    async def _plan(self, image: str, options: BoxOptions) -> ImagePlan:
        found = None
        if self._engine.support.may_have_quota:
            with suppress(Unavailable):
                found = await self._probe(image, options, with_quota=True)
        # Some kinds of storage accept a size and ignore it.
        has_quota = found is not None and found.disk_bytes <= self.config.limits.disk_mb * MIB
        found = found or await self._probe(image, options, with_quota=False)
        mounted = [target for _, target, _ in self._binds(options)]
        directories = directories_to_add(found, mounted)
        return ImagePlan(directories, await self._engine.volumes(image), mounted, has_quota)

    async def _probe(self, image: str, options: BoxOptions, *, with_quota: bool) -> Findings:
        probing = self._options(options) | {"entrypoint": python_command(probe, *DIRECTORIES)}
        host_options = self._host_options(options, with_quota=with_quota)
        async with (
            self._engine.create(image, probing, host_options) as container,
            self._engine.start(container) as attachment,
        ):
            output = BufferedByteReceiveStream(attachment)
            try:
                line = await output.receive_until(b"\n", _LONGEST_FINDINGS)
                return msgspec.json.decode(line, type=Findings)
            except (
                anyio.IncompleteRead,
                anyio.BrokenResourceError,
                anyio.DelimiterNotFound,
                msgspec.DecodeError,
            ):
                stderr = await attachment.stderr.text()
                raise Unavailable(
                    f"The image can't run python3, which boxes need. {stderr}".strip()
                ) from None

    def _binds(self, options: BoxOptions) -> list[tuple[str, str, bool]]:
        """The source and target of each of a box's mounts, and whether it is writable."""
        mounts = options.mounts_among(self._mounts)
        secrets = dict.fromkeys(path for mount in mounts for path in self._secret_files[mount])
        binds: list[tuple[str, str, bool]] = []
        for mount in mounts:  # the engine orders them itself, so drop those that a later one covers
            target = mount.target or mount.source
            binds = [bind for bind in binds if not PurePosixPath(bind[1]).is_relative_to(target)]
            binds.append((mount.source, target, mount.writable))
        return [*binds, *((os.devnull, path, False) for path in secrets)]

    def _disk_rules(self, limits: LimitsConfig) -> DiskRules:
        size = limits.disk_mb * MIB
        # This bounds every file that the box writes, and a mount's are outside its disk.
        largest_file = None if self._writes_to_host else size
        return DiskRules(size=size, reserve=self._disks.reserve, largest_file=largest_file)

    def _options(self, options: BoxOptions) -> dict[str, Any]:
        user = options.user or self.settings.user
        if user is None and self._writes_to_host:
            # The image's user is often root, and would leave root's files on the host. Under a
            # rootless engine, only root is the engine's own user there, and may write at all.
            own = f"{os.getuid() or _NOBODY}:{os.getgid() or _NOBODY}"
            user = "0:0" if self._engine.support.is_rootless else own
        return {
            "entrypoint": list(SUPERVISOR_ARGV),
            # Stdin closes with our connection. So if we die, the supervisor leaves.
            "stdin_open": True,
            "user": user,
            "hostname": "box",
            "healthcheck": {"test": ["NONE"]},
        }

    def _host_options(self, options: BoxOptions, *, with_quota: bool) -> dict[str, Any]:
        limits = options.limits_within(self.config.limits)
        rlimits = []
        if largest_file := self._disk_rules(limits).largest_file:
            rlimits.append({"name": "fsize", "soft": largest_file, "hard": _UNLIMITED})
        if not self._engine.support.memory:
            memory = limits.memory_mb * MIB
            rlimits.append({"name": "data", "soft": memory, "hard": memory})
        tmpfs_bytes = tmpfs_mb(disk_mb=limits.disk_mb, memory_mb=limits.memory_mb) * MIB
        return {
            "auto_remove": True,
            "init": False,  # the supervisor is process 1
            "log_config": {"type": "none"},  # or the engine would store the whole stream
            "network_mode": "none",
            "extra_hosts": {"box": "127.0.0.1"},
            "cap_drop": ["ALL"],
            "cap_add": list(self.settings.capabilities),
            "security_opt": ["no-new-privileges"],
            "runtime": self.settings.runtime,
            "mem_limit": f"{limits.memory_mb}m",
            "memswap_limit": f"{limits.memory_mb}m",
            "pids_limit": limits.processes,
            "cpu_shares": limits.cpu_weight * 1024 // 100,
            "shm_size": tmpfs_bytes // SHARED_MEMORY_SHARE,
            "storage_opt": {"size": str(limits.disk_mb * MIB)} if with_quota else None,
            "ulimits": rlimits,
            "tmpfs": {
                path: "ro"
                for mount in options.mounts_among(self._mounts)
                for path in self._shown_storage[mount]
            },
            "mounts": [
                {"Type": "bind", "Source": source, "Target": target, "ReadOnly": not writable}
                for source, target, writable in self._binds(options)
            ],
        }
