"""The default provider: Linux namespaces over the host's read-only system directories."""

import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from sandbox.boxes.bundle import SUPERVISOR_ARGV
from sandbox.boxes.checkpoints.records import images_in_use
from sandbox.boxes.disk.folders import BoxDisks
from sandbox.boxes.disk.inode_quota import InodeQuota
from sandbox.boxes.errors import BoxLost
from sandbox.boxes.images.library import ImageLibrary
from sandbox.boxes.images.settings import ImageSettings
from sandbox.boxes.images.store import Image, ImageStore
from sandbox.boxes.layers.ids import IdRange
from sandbox.boxes.layers.in_box.runtime import HOST_PROGRAMS
from sandbox.boxes.layers.launcher import ForkedBox, LayerLauncher, Stack
from sandbox.boxes.limits import FILES_PER_MB, tmpfs_mb
from sandbox.boxes.link import Link
from sandbox.boxes.linux.jail import (
    IDENTITY_ENV,
    IDENTITY_FILES,
    SHARED_MEMORY_SHARE,
    HostFacts,
    Jail,
)
from sandbox.boxes.linux.launcher import Launcher, can_stage
from sandbox.boxes.linux.local_process import LocalProcess, find_program, run_locally
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.boxes.linux.seccomp import Filters
from sandbox.boxes.network.capture import Capturer
from sandbox.boxes.options import NO_OPTIONS, BoxOptions
from sandbox.boxes.providers.base import Place, Provider
from sandbox.boxes.providers.mounts import identify, local_mounts, paths_in_box, secret_files
from sandbox.boxes.supervisor import setup
from sandbox.concurrency.background import Background, open_background
from sandbox.config import ConfigFile
from sandbox.in_box import SYSTEM_PATH
from schemas.config import LimitsConfig, Mount
from schemas.errors import Unavailable

_NAMESPACE_ADVICE = (
    "If this host restricts user namespaces: on Ubuntu, give bwrap an AppArmor profile with "
    "`userns,` or run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`; elsewhere, run "
    "`sudo sysctl user.max_user_namespaces=16384` (and kernel.unprivileged_userns_clone=1 if it "
    "exists); in a container, see docs/boxes.md."
)
#: The default storage where root can't stage, as in a container: boxes can't reach its home.
_OPEN_STORAGE = Path("/var/lib/towline")


class BubblewrapSettings(ImageSettings, frozen=True):
    #: Whom boxes run as when the gateway is root.
    user: str = "nobody"
    #: Whether system calls are filtered.
    seccomp: bool = True
    #: Whether default boxes are forked, where the host allows it. If not, bubblewrap starts each.
    zygote: bool = True


class BubblewrapProvider(Provider):
    Settings = BubblewrapSettings
    supported_options = frozenset({"image", "limits", "mounts"})
    try_at_start = True
    default_spares = 1

    settings: BubblewrapSettings
    #: These two are set by `prepare`.
    id_range: IdRange
    images: ImageLibrary

    _disks: BoxDisks
    _layers: LayerLauncher
    _launcher: Launcher
    _capturer: Capturer
    _filters = Filters()
    #: What all boxes' jails have in common.
    _jail: Jail
    #: The host's paths that a box mounts or hides. If one is replaced, spare boxes are stale.
    _mounted: list[str]
    #: What each mount, and None for the system directories, would give away: by path in the box.
    _hidden_files: dict[Mount | None, dict[str, str]]
    _hidden_storage: dict[Mount | None, dict[str, str]]
    _shared_memory_quota: InodeQuota

    def __init__(self, name: str, file: ConfigFile) -> None:
        super().__init__(name, file)
        self._prepared = ExitStack()
        self._mounts = local_mounts(file)
        #: Whether a box has run on layers, which the storage folder's filesystem may not allow.
        self._layers_work = False
        #: Why bubblewrap starts each default box, if it does.
        self._not_forked: str | None = "the zygote is switched off"

    async def prepare(self, background: Background) -> None:
        for program in ("python3", "bash"):
            find_program(program, program, SYSTEM_PATH)
        await self.host_limits.prepare()
        await anyio.to_thread.run_sync(self._set_up, background)
        background.keep_running(self._disks.guard.run)
        files = self.host_limits.memory_mb * FILES_PER_MB // SHARED_MEMORY_SHARE
        self._shared_memory_quota = InodeQuota(files)
        background.keep_running(self._shared_memory_quota.keep_imposing)
        if self.settings.zygote:
            self._not_forked = None
            self._not_forked = await self._problem_starting(None)

    async def aclose(self) -> None:
        await anyio.to_thread.run_sync(self._prepared.close)

    def describe(self) -> list[str]:
        user = [f"boxes run as {self.settings.user}"] if os.geteuid() == 0 else []
        calls = "filtered by seccomp" if self._filters.usual else "not filtered"
        problem = self._layers.problem(self._jail.host.kernel)
        return [
            *user,
            *([f"bwrap starts each box ({self._not_forked})"] if self._not_forked else []),
            f"system calls: {calls}",
            self._capturer.describe(),
            *self._disks.describe(),
            *self.host_limits.describe(),
            f"images: {problem}" if problem else self.images.describe(),
        ]

    async def fingerprint(self) -> object:
        mounted = await anyio.to_thread.run_sync(identify, self._mounted)
        image = self.settings.image
        return mounted, image and await self.images.id_of(image)

    def open_image_store(self) -> ImageStore:
        """The store, for which the provider need not be prepared. Close its `ids`. This blocks."""
        storage = self.file.storage_directory
        if os.geteuid() == 0 and not can_stage() and not self.file.config.storage.path:
            storage = _OPEN_STORAGE
        ids = IdRange(find_program("bwrap", "bubblewrap"), self.settings.first_id)
        self.storage, self.id_range = storage, ids
        self.file_rights, self.overlay_prefix = ids.prefix, ids.xattr_prefix
        return ImageStore(storage, ids, partial(images_in_use, storage))

    @asynccontextmanager
    async def open(self, options: BoxOptions) -> AsyncIterator[Place]:
        options = replace(options, image=options.image or self.settings.image)
        async with self.open_on(None, options) as place:
            yield place

    async def layers_problem(self) -> str | None:
        if not self._layers_work and (cause := await self._problem_starting(Stack())):
            return f"They need overlayfs to work in the storage folder: {cause}."
        self._layers_work = True
        return None

    def open_layers(
        self, lowers: Sequence[Path], top: Path | None, options: BoxOptions
    ) -> AbstractAsyncContextManager[Place]:
        if options.image is None:
            options = replace(options, image=self.settings.image)
        return self.open_on(Stack(lowers=lowers, top=top), options)

    @asynccontextmanager
    async def open_on(self, stack: Stack | None, options: BoxOptions) -> AsyncIterator[Place]:
        """Make a place on these layers and the options' image. With neither, it is a plain one."""
        if not options.image:
            async with self._open(stack, options) as place:
                place.files, place.env = IDENTITY_FILES, IDENTITY_ENV
                yield place
            return
        async with self.images.using(options.image) as image:
            above = stack or Stack()
            stack = Stack(lowers=[*above.lowers, *image.layers], is_image=True, top=above.top)
            async with self._open(stack, options) as place:
                _apply_image(image, place)
                yield place

    async def _problem_starting(self, stack: Stack | None) -> str | None:
        """Start a box, and say why that failed, if it did."""
        try:
            async with self._open(stack, NO_OPTIONS) as place, open_background() as background:
                link = Link(place.stream, loaded=place.loaded)
                background.start(link.run)
                with suppress(BoxLost):
                    await link.call(setup.enter, "/", {})
                    return None
                cause = await place.startup_error() or "its supervisor has gone"
        except Unavailable as error:
            cause = str(error)
        return cause.rstrip(".")

    @asynccontextmanager
    async def _open(self, stack: Stack | None, options: BoxOptions) -> AsyncIterator[Place]:
        limits = options.limits_within(self.config.limits)
        mounts = options.mounts_among(self._mounts)
        async with (
            self.host_limits.group(limits) as group,
            self._disks.root_for(group, limits.disk_mb, stack.top if stack else None) as root,
        ):
            jail = self._jail_for(group, root, limits, mounts)
            # Only bubblewrap's staging says why a folder of root's can't be mapped.
            is_forked = stack or not (self._not_forked or any(m.map_root for m in mounts))
            running = (
                self._layers.run(jail, stack, group, self._hidden_sources(mounts))
                if is_forked
                else self._run(group, jail)
            )
            async with running as process:
                group.track(process.pid)

                async def startup_error() -> str:
                    return _with_advice(await process.startup_error())

                place = Place(
                    stream=process.stream, limits=group.limits, startup_error=startup_error
                )
                place.changes, place.is_overlay = root / "upper" if stack else root, bool(stack)
                if isinstance(process, ForkedBox):
                    place.capture = partial(self._capturer.capture, process.network)
                    place.loaded = process.loaded
                else:
                    place.capture = partial(self._capturer.capture, process.pid)
                    if all(mount.target != "/dev/shm" for mount in mounts):
                        place.monitor = partial(self._shared_memory_quota.cover, process.pid)
                yield place

    def _hidden_sources(self, mounts: list[Mount]) -> list[str]:
        return [
            source
            for hidden in (self._hidden_files, self._hidden_storage)
            for mount in (None, *mounts)
            for source in hidden[mount].values()
        ]

    def _jail_for(
        self, group: ResourceGroup, root: Path, limits: LimitsConfig, mounts: list[Mount]
    ) -> Jail:
        memory_mb = min(limits.memory_mb, self.host_limits.memory_mb)
        shown = [None, *mounts]
        return replace(
            self._jail,
            root=str(root),
            tmpfs_mb=tmpfs_mb(disk_mb=limits.disk_mb, memory_mb=memory_mb),
            mounts=mounts,
            hidden_files=[path for mount in shown for path in self._hidden_files[mount]],
            hidden_directories=[path for mount in shown for path in self._hidden_storage[mount]],
            ulimits=[
                *self.host_limits.ulimit_options(group.limits),
                *self._disks.ulimit_options(limits.disk_mb),
            ],
        )

    @asynccontextmanager
    async def _run(self, group: ResourceGroup, jail: Jail) -> AsyncIterator[LocalProcess]:
        # Not a memfd, which conda's Pythons lack, nor a pipe, which may hold only two pages.
        sender, filter_file = socket.socketpair()
        seccomp_filter = self._filters.for_box(jail.mounts)
        with filter_file:
            with sender:
                sender.sendall(seccomp_filter)
            fds = [filter_file.fileno()] if seccomp_filter else []
            jail = replace(jail, seccomp_fd=fds[0] if fds else None)
            argv = [*group.prefix, *self._launcher.argv(jail)]
            async with run_locally(argv, exit_timeout=0.5, pass_fds=fds) as process:
                filter_file.close()
                yield process

    def _set_up(self, background: Background) -> None:
        host = HostFacts.local(self.settings.user)
        self._capturer = Capturer()
        self._prepared.callback(self._capturer.close)
        ids = host.unprivileged_ids("box.providers.bubblewrap.user")
        store = self.open_image_store()
        self.images = ImageLibrary(store, self.settings, self.file.config.storage.reserve_mb)
        storage = self.storage
        self._prepared.callback(self.id_range.close)
        try:
            self._disks = BoxDisks(self.file, storage, ids, [] if ids else self.id_range.prefix)
            self._prepared.callback(self._disks.close)
        except OSError as error:
            raise Unavailable(
                f"Boxes can't keep their files in {storage}: {error}. Set storage.path."
            ) from None
        if self.settings.seccomp:
            guard = self._disks.guard
            max_allocation = None if guard.has_quotas else guard.size
            self._filters = Filters.compile(self._mounts, max_allocation)
        self._launcher = Launcher(host, ids, self._disks.folder)
        self._prepared.callback(self._launcher.close)
        self._layers = LayerLauncher(
            self.id_range, self._disks.folder, ids, self._filters, background
        )

        system = [Mount(source=path, target=path) for path in host.bound_paths]
        shown = {key: [key] if key else system for key in (None, *self._mounts)}
        self._hidden_files = {key: secret_files(self.file, shown[key]) for key in shown}
        self._hidden_storage = {key: paths_in_box([storage], shown[key]) for key in shown}
        self._mounted = [
            *(mount.source for mount in (*system, *self._mounts)),
            *(source for hidden in self._hidden_files.values() for source in hidden.values()),
        ]
        self._jail = Jail(host=host, command=SUPERVISOR_ARGV)


def _apply_image(image: Image, place: Place) -> None:
    defaults = image.defaults
    place.image, place.fallbacks = image.id, HOST_PROGRAMS
    place.user = defaults.user or "0"
    if defaults.cwd and defaults.cwd != "/":  # which builders write for an image with no WORKDIR
        place.cwd = os.path.join("/", defaults.cwd)
    variables = (variable.partition("=") for variable in defaults.env or ())
    place.env = {"PATH": SYSTEM_PATH} | {name: value for name, _, value in variables if name}


def _with_advice(stderr: str) -> str:
    """A failed bubblewrap's message, and what to do about it."""
    if "Unknown option --size" in stderr:
        return f"{stderr}. Install bubblewrap 0.7 or later, or use another provider."
    refused = any(sign in stderr for sign in ("namespace", "uid map", "not permitted"))
    return f"{stderr}. {_NAMESPACE_ADVICE}" if refused else stderr


PROVIDER = BubblewrapProvider
