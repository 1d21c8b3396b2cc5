"""The provider of boxes on other machines: it chooses a host, and confines a box on it."""

import logging
import math
import posixpath
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Annotated, Literal

import anyio
import msgspec
from msgspec import Meta

from sandbox.boxes.bundle import SUPERVISOR_ARGV
from sandbox.boxes.limits import Limits, tmpfs_mb
from sandbox.boxes.linux.host_limits import FIRST_KERNEL_TO_COUNT_BY_NAMESPACE
from sandbox.boxes.linux.jail import IDENTITY_ENV, IDENTITY_FILES, SYSTEM_PATTERNS, HostFacts, Jail
from sandbox.boxes.linux.seccomp import SetId, compile_filter
from sandbox.boxes.linux.survey import survey
from sandbox.boxes.options import BoxOptions
from sandbox.boxes.providers.base import Place, Provider
from sandbox.boxes.providers.mounts import pinned
from sandbox.boxes.supervisor.scratch import new_scratch_path
from sandbox.concurrency.background import Background
from sandbox.config import ConfigFile
from sandbox.in_box import SYSTEM_PATH
from sandbox.net import ssh
from schemas.config import Count, Section
from schemas.errors import InvalidParams, OverLimit, Unavailable

logger = logging.getLogger(__name__)

#: OpenSSH starts dropping connections once 10 are logging in.
_PARALLEL_LOGINS = 6
#: For this many seconds after it failed, a host is tried last.
_BACKOFF_SECONDS = 60


class HostSettings(ssh.SshTarget, frozen=True):
    #: How many boxes it holds at once.
    capacity: Count = 16
    confinement: Literal["bubblewrap", "none"] = "bubblewrap"
    #: Whom confined boxes run as when `user` is root.
    box_user: Annotated[str, Meta(min_length=1)] = "nobody"


class SshSettings(Section, frozen=True):
    hosts: Annotated[tuple[HostSettings, ...], Meta(min_length=1)]


class Host:
    """A machine, with its count of boxes and the time of its last failure."""

    def __init__(self, settings: HostSettings) -> None:
        self.settings = settings
        self.survey = ssh.query(survey, SYSTEM_PATTERNS, settings.box_user)
        self.boxes = 0
        self.failed_at = -math.inf
        self.logins = anyio.Semaphore(_PARALLEL_LOGINS)

    def has_room(self) -> bool:
        return self.boxes < self.settings.capacity

    def rank(self) -> tuple[bool, float]:
        failed_lately = anyio.current_time() - self.failed_at < _BACKOFF_SECONDS
        return failed_lately, self.boxes / self.settings.capacity


class SshProvider(Provider):
    Settings = SshSettings
    supported_options = frozenset({"limits", "mounts"})

    def __init__(self, name: str, file: ConfigFile) -> None:
        super().__init__(name, file)
        self._hosts = [Host(host.with_paths_from(file.path.parent)) for host in self.settings.hosts]
        for index, mount in enumerate(self.config.mounts):
            if not (mount.source.startswith("/") and (mount.target or "/").startswith("/")):
                cause = "with the ssh provider, these are absolute paths on the remote host"
                raise file.error(("box", "mounts", index), cause)
        self._mounts = pinned(self.config.mounts, posixpath.normpath)

    async def prepare(self, background: Background) -> None:
        self._background = background
        await ssh.load_library()

    def describe(self) -> list[str]:
        return [
            f"{host} takes {host.capacity} boxes, with confinement: {host.confinement}"
            for host in self.settings.hosts
        ]

    @asynccontextmanager
    async def open(self, options: BoxOptions) -> AsyncIterator[Place]:
        untried = list(self._hosts)
        if needs_confinement := options.chosen.keys() & self.supported_options:
            untried = [host for host in untried if host.settings.confinement != "none"]
            if not untried:
                raise InvalidParams(f"Unconfined boxes have no option `{min(needs_confinement)}`.")
        problems = []
        async with AsyncExitStack() as stack:
            while candidates := [host for host in untried if host.has_room()]:
                untried.remove(host := min(candidates, key=Host.rank))
                try:
                    place = await stack.enter_async_context(self._open_on(host, options))
                except Unavailable as error:
                    logger.warning("%s", error)
                    host.failed_at = anyio.current_time()
                    problems.append(str(error))
                else:
                    yield place
                    return
        if problems:
            raise Unavailable(" ".join(problems))
        raise OverLimit(
            "Every host holds as many boxes as its `capacity` in box.providers.ssh.hosts. "
            "Try again when a session has ended."
        )

    @asynccontextmanager
    async def _open_on(self, host: Host, options: BoxOptions) -> AsyncIterator[Place]:
        """Open a box on a connection of its own, so that it never waits behind another's bytes."""
        settings = host.settings
        host.boxes += 1
        try:
            async with AsyncExitStack() as stack:
                async with host.logins:
                    connection = await stack.enter_async_context(ssh.connect(settings))
                watchdog = await stack.enter_async_context(
                    ssh.open_watchdog(connection, settings, self._background, host.survey)
                )
                try:
                    facts = msgspec.json.decode(watchdog.answer, type=HostFacts)
                except msgspec.DecodeError as error:
                    raise Unavailable(f"{settings} could not be surveyed: {error}") from None
                if settings.confinement == "none":
                    scratch = new_scratch_path(facts.temp_directory)
                    await watchdog.run(SUPERVISOR_ARGV, scratch=scratch)
                    yield Place.unconfined(watchdog, scratch, watchdog.startup_error)
                else:
                    yield await self._start_confined(watchdog, facts, settings, options)
        finally:
            host.boxes -= 1

    async def _start_confined(
        self, watchdog: ssh.Watchdog, facts: HostFacts, host: HostSettings, options: BoxOptions
    ) -> Place:
        if not facts.bwrap:
            raise Unavailable(
                f"{host} has no bwrap to confine boxes with. Install bubblewrap there or, for "
                'trusted code only, give that host "confinement": "none".'
            )
        wanted = options.limits_within(self.config.limits)
        memory_mb = min(wanted.memory_mb, facts.memory_mb)
        disk_mb = tmpfs_mb(disk_mb=wanted.disk_mb, memory_mb=memory_mb)
        limits = Limits(memory_mb=memory_mb, disk_mb=disk_mb)
        ulimits = [f"-d {memory_mb * 1024}"]  # an account can't be expected to have cgroups
        if facts.kernel >= FIRST_KERNEL_TO_COUNT_BY_NAMESPACE:
            limits.processes = wanted.processes
            ulimits.append(f"-u {wanted.processes}")
        jail = Jail(
            host=facts,
            command=["sh", "-c", 'echo; exec "$@"', "sh", *SUPERVISOR_ARGV],
            tmpfs_mb=disk_mb,
            mounts=options.mounts_among(self._mounts),
            ulimits=ulimits,
        )
        seccomp = None
        if sys.platform == "linux":  # only there is libseccomp
            set_id: SetId = "refuse" if any(mount.writable for mount in jail.mounts) else "allow"
            for_host = partial(
                compile_filter, max_allocation=None, set_id=set_id, machine=facts.machine
            )
            seccomp = await anyio.to_thread.run_sync(for_host)
        await watchdog.run(
            jail.argv(),
            env={"PATH": SYSTEM_PATH},
            ids=facts.unprivileged_ids(f"`box_user` of {host}"),
            seccomp=seccomp,
        )
        # The `echo` tells a working host from a broken one while we can still try the next.
        with (
            anyio.move_on_after(host.connect_timeout),
            suppress(anyio.EndOfStream, anyio.BrokenResourceError),
        ):
            await watchdog.receive(1)
            return Place(
                stream=watchdog,
                files=IDENTITY_FILES,
                env=IDENTITY_ENV,
                limits=limits,
                startup_error=watchdog.startup_error,
            )
        raise Unavailable(
            f"{host} can't confine a box: {await watchdog.startup_error() or 'no answer'}"
        )


PROVIDER = SshProvider
