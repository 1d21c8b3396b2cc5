"""Holding programs on this host to `box.limits`: by cgroups where they can be had, else rlimits."""

import itertools
import os
import re
import resource
import subprocess
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio

from sandbox.boxes.limits import Limits
from sandbox.boxes.linux.cgroup_mounts import (
    memory_ceiling,
    memory_limits,
    own_cgroups,
    why_controllers_are_missing,
    why_not_divisible,
)
from sandbox.boxes.linux.cgroups import Allowance, CgroupTree, remove_when_empty
from sandbox.boxes.linux.memory_guard import MemoryGuard
from sandbox.boxes.linux.resource_group import ResourceGroup, joining
from schemas.config import MIB, LimitsConfig
from schemas.errors import OverLimit, Unavailable

#: How much of the host's memory boxes may have, together or alone. The gateway needs the rest.
_SHARE_OF_HOST = 3 / 4
#: Where the kernel steps in, if they pass that share faster than the memory guard can act.
_HARD_SHARE_OF_HOST = 7 / 8
#: The guard also acts when a container, with the gateway and all else in it, is this full.
_FULL_CONTAINER = 15 / 16
#: Before it, RLIMIT_NPROC counts a user's processes in all boxes and on the host as one.
FIRST_KERNEL_TO_COUNT_BY_NAMESPACE = (5, 14)

_CGROUP_CURE = (
    "Give the gateway a cgroup of its own: Delegate=yes in its systemd unit, or "
    "`systemd-run --user --scope -p Delegate=yes towline serve`."
)

#: One group's directories in each hierarchy, the last being the one to join.
_Cgroups = dict[CgroupTree, list[Path]]


class HostLimits:
    """The limits on memory, processes and CPU of all that runs for sessions on the gateway's host.

    It touches nothing until `prepare` or `group` is first called.
    """

    #: What one group may use. Set by `prepare`.
    memory_mb: int
    _each: Allowance
    _guard: MemoryGuard
    #: What enforces each controller's limit. One that nothing enforces is absent.
    _means: dict[str, str]

    def __init__(self, config: LimitsConfig) -> None:
        self._config = config
        #: What one box may keep on disk.
        self.disk_mb = config.disk_mb
        self._preparing = anyio.Lock()
        self._prepared = anyio.Event()
        #: More threads would only wait for the kernel's lock, and fight over Python's.
        self._adders = anyio.CapacityLimiter(2)
        self._names = map("box-{}".format, itertools.count(1))
        #: Made as one group goes, so that the next needn't wait.
        self._unused: _Cgroups | None = None
        self._is_making_ahead = False
        self._trees: list[CgroupTree] = []
        self._obstacle = "the host has not mounted them"

    async def prepare(self) -> None:
        """Find out what this host can enforce, unless that is known."""
        if not self._prepared.is_set():
            async with self._preparing:
                if not self._prepared.is_set():
                    await anyio.to_thread.run_sync(self._set_up)
                    self._prepared.set()

    async def guard_memory(self) -> None:
        """Run the memory guard, until cancelled."""
        await self._prepared.wait()
        await self._guard.run()

    async def aclose(self) -> None:
        while self._trees:
            await anyio.to_thread.run_sync(self._trees.pop().close)

    def describe(self) -> list[str]:
        """What `towline doctor` says of each limit."""
        config, means = self._config, self._means
        memory = f"{self.memory_mb} MB"
        if self.memory_mb < config.memory_mb:
            memory += " (lowered to 3/4 of the host's)"
        facts = [
            f"{name}: {amount}, by {means[controller]}"
            if controller in means
            else f"{name}: not limited"
            for name, controller, amount in (
                ("memory", "memory", memory),
                ("processes", "pids", config.processes),
                ("CPU share", "cpu", f"weight {config.cpu_weight}"),
            )
        ]
        if means["memory"] == "rlimit":
            facts[0] += " and periodic checks"
        if "rlimit" in means.values() or len(means) < 3:
            cure = "" if self._trees else f" {_CGROUP_CURE}"
            facts.append(f"cgroups are lacking ({self._obstacle}).{cure}")
        return facts

    def ulimit_options(self, limits: Limits) -> list[str]:
        """What bash's `ulimit` must set, inside a box's user namespace, for lack of cgroups."""
        options = []
        if limits.memory_mb and self._means["memory"] == "rlimit":
            # Not RLIMIT_AS: node and Java reserve far more address space than they ever use.
            kilobytes = _within_ours(resource.RLIMIT_DATA, limits.memory_mb * MIB) // 1024
            options.append(f"-d {kilobytes}")
        if limits.processes and self._means.get("pids") == "rlimit":
            options.append(f"-u {_within_ours(resource.RLIMIT_NPROC, limits.processes)}")
        return options

    @asynccontextmanager
    async def group(self, config: LimitsConfig | None = None) -> AsyncIterator[ResourceGroup]:
        """Yield an empty group with a box's limits. End its processes before leaving the block.

        Args:
            config: Lower limits than `box.limits`.
        """
        await self.prepare()
        if not await self._guard.has_room_for_another():
            raise OverLimit("The host's memory is short. Try again when other sessions have ended.")
        config = config or self._config
        memory_mb = min(config.memory_mb, self.memory_mb)
        allowance = Allowance(memory_mb * MIB, config.cpu_weight, config.processes)
        made = None
        if allowance == self._each:
            made, self._unused = self._unused, None
        try:
            if made is None:
                # In a thread, as the kernel has one lock for all cgroups, and others hold it long.
                made = await anyio.to_thread.run_sync(self._add, allowance, limiter=self._adders)
        except OSError as error:
            raise Unavailable(f"The box's cgroup could not be made: {error}") from None
        limits = Limits(
            memory_mb=memory_mb,
            processes=config.processes if "pids" in self._means else None,
            cgroups=[str(path) for directories in made.values() for path in directories],
        )
        group = ResourceGroup(made, limits)
        self._guard.watch(group)
        try:
            yield group
        finally:
            self._guard.groups.remove(group)
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._remove, made)
                if self._unused is None and not self._is_making_ahead:
                    self._is_making_ahead = True
                    with suppress(OSError):  # the next box tries again, and is told
                        self._unused = await anyio.to_thread.run_sync(self._add, self._each)
                    self._is_making_ahead = False

    def _set_up(self) -> None:
        config = self._config
        cgroups = own_cgroups()
        ceiling = memory_ceiling(cgroups)
        share = int(ceiling * _SHARE_OF_HOST)
        together = Allowance(int(ceiling * _HARD_SHARE_OF_HOST), config.cpu_weight)
        self.memory_mb = min(config.memory_mb, share // MIB)
        self._each = Allowance(self.memory_mb * MIB, config.cpu_weight, config.processes)
        for own in cgroups:
            try:
                if reason := why_not_divisible(own):
                    raise OSError(reason)
                self._obstacle = why_controllers_are_missing(own) or self._obstacle
                self._trees.append(self._tried_out(CgroupTree(own, together)))
            except OSError as error:
                self._obstacle = f"{error.strerror}: {own.directory}" if error.errno else str(error)
        self._means = dict.fromkeys(_rlimits_that_work(), "rlimit") | {
            name: f"cgroup v{tree.version}" for tree in self._trees for name in tree.controllers
        }
        budgets = {
            path: int(most * _FULL_CONTAINER) for path, most in memory_limits(cgroups).items()
        }
        budgets |= {tree.directory: share for tree in self._trees if "memory" in tree.controllers}
        unenforced = self._each.memory_bytes if self._means["memory"] == "rlimit" else None
        self._guard = MemoryGuard(budgets, unenforced)

    def _add(self, allowance: Allowance) -> _Cgroups:
        name = next(self._names)
        with ExitStack() as undo:
            for tree in self._trees:
                undo.callback(remove_when_empty, tree.directory / name)
            made = {tree: tree.add(name, allowance) for tree in self._trees}
            undo.pop_all()
        return made

    def _remove(self, made: _Cgroups) -> None:
        for directories in made.values():
            remove_when_empty(directories[0])

    def _tried_out(self, tree: CgroupTree) -> CgroupTree:
        """Being let to make a cgroup doesn't prove that a process may join it."""
        try:
            file = tree.join_file(tree.add("trial", self._each)[-1])
            trial = subprocess.run([*joining([file]), "/bin/true"], capture_output=True, env={})
            if trial.returncode:
                raise OSError(f"no process may join {file.parent}")
        except OSError:
            tree.close()
            raise
        remove_when_empty(tree.directory / "trial")
        return tree


def _rlimits_that_work() -> list[str]:
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return ["memory", "pids"] if kernel >= FIRST_KERNEL_TO_COUNT_BY_NAMESPACE else ["memory"]


def _within_ours(limit: int, wanted: int) -> int:
    """A hard limit that we were given can't be raised."""
    ours = resource.getrlimit(limit)[1]
    return wanted if ours == resource.RLIM_INFINITY else min(wanted, ours)
