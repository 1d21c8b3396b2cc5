"""Cgroups for boxes, v1 or v2, made below the gateway's own. Every call here may block.

OWN/towline-ID/          all the boxes of one gateway; locked for as long as it lives
OWN/towline-ID/box-N/    one box
OWN/towline-gateway/     v2 only: the gateway, as OWN may not both hold processes and divide
"""

import errno
import fcntl
import os
import re
import secrets
import time
from collections.abc import Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from sandbox.boxes.linux.cgroup_mounts import OwnCgroup

_TREE_NAME = re.compile(r"towline-[0-9a-f]{12}")
_GATEWAY_LEAF = "towline-gateway"
#: Absent where the kernel doesn't account for swap.
_OPTIONAL_FILES = ("memory.swap.max", "memory.memsw.limit_in_bytes")
_SECONDS_TO_EMPTY = 5
#: The lines of memory.stat that count, by cgroup version.
_UNRECLAIMABLE = {
    1: ("total_rss", "total_shmem"),
    2: ("anon", "shmem", "sock", "pagetables", "kernel_stack", "slab_unreclaimable"),
}


@dataclass(frozen=True)
class Allowance:
    """The limits of one cgroup."""

    memory_bytes: int
    cpu_weight: int
    processes: int | None = None

    def files(self, version: int, controllers: Set[str]) -> dict[str, int | str]:
        """What to write in a cgroup, in order."""
        files: dict[str, int | str] = {"pids.max": self.processes or "max"}
        if version == 2:
            files["memory.max"] = self.memory_bytes
            files["memory.swap.max"] = 0
            files["cpu.weight"] = self.cpu_weight
        else:
            files["memory.limit_in_bytes"] = self.memory_bytes
            files["memory.memsw.limit_in_bytes"] = self.memory_bytes
            files["memory.oom_control"] = 0  # kill at the limit, even if our parent would freeze
            files["cpu.shares"] = self.cpu_weight * 1024 // 100
        return {name: files[name] for name in files if name.partition(".")[0] in controllers}


class CgroupTree:
    """This gateway's part of one hierarchy. Making it raises OSError if that can't be had."""

    def __init__(self, own: OwnCgroup, together: Allowance) -> None:
        self.version = own.version
        self.controllers = own.controllers
        with ExitStack() as undo:
            if own.version == 2:
                self.controllers &= set((own.directory / "cgroup.controllers").read_text().split())
                if not self.controllers:
                    raise OSError(f"{own.directory} was given no controllers")
            _sweep(own.directory)
            if own.version == 2:
                _make_divisible(own.directory, self.controllers, undo)
            self.directory = _make_locked(own.directory, undo)
            self._allow(self.directory, together)
            if own.version == 2:
                _switch(self.directory, "+", self.controllers)
            self._undo = undo.pop_all()

    def close(self) -> None:
        with suppress(OSError):
            self._undo.close()

    def add(self, name: str, allowance: Allowance) -> list[Path]:
        """Make a box's cgroup. Return its directories, the last being the one to join."""
        made = [self.directory / name]
        made[0].mkdir()
        self._allow(made[0], allowance)
        if os.geteuid() != 0:
            # The box runs as the owner of these files, and may mount the cgroup that it is in.
            # So it goes one level down, from where its limits are out of sight.
            made.append(made[0] / "inside")
            made[1].mkdir()
        return made

    def join_file(self, cgroup: Path) -> Path:
        """The file in which a process of one thread writes 0 to join a cgroup.

        Moving a whole process takes a global lock, for which the kernel may wait out an RCU grace
        period of many milliseconds. A thread that moves itself needs none, but only v1 has that.
        """
        return cgroup / ("tasks" if self.version == 1 else "cgroup.procs")

    def _allow(self, cgroup: Path, allowance: Allowance) -> None:
        for name, value in allowance.files(self.version, self.controllers).items():
            try:
                _write(cgroup / name, value)
            except FileNotFoundError:
                if name not in _OPTIONAL_FILES:
                    raise


def remove_when_empty(cgroup: Path) -> None:
    """Remove a box's cgroup, once its processes, which are being killed, have gone."""
    give_up = time.monotonic() + _SECONDS_TO_EMPTY
    while not _remove(cgroup) and time.monotonic() < give_up:
        time.sleep(0.005)


def memory_in_use(cgroup: Path) -> int:
    """The bytes in a cgroup and those below it that the kernel can't reclaim, as it can caches."""
    words = (cgroup / "memory.stat").read_text().split()
    stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    return sum(stat.get(name, 0) for name in _UNRECLAIMABLE[1 if "total_rss" in stat else 2])


def members_below(cgroup: Path) -> list[int]:
    """The processes in a cgroup and in those below it."""
    pids: list[int] = []
    for directory, _, _ in os.walk(cgroup):
        with suppress(OSError):  # it was removed meanwhile
            pids += _members(Path(directory))
    return pids


def _make_divisible(own: Path, controllers: Set[str], undo: ExitStack) -> None:
    """Let a v2 cgroup's children have controllers. Unless it is the root, it must be empty."""
    missing = controllers - set((own / "cgroup.subtree_control").read_text().split())
    if not (own / "cgroup.type").exists():  # the root, which others divide too
        _switch(own, "+", missing)
        return
    residents = _members(own)
    ours = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
    if (residents - ours) & _members(own):  # read again, as a child of ours may have just ended
        raise OSError(f"other programs run in {own} too")
    leaf = own / _GATEWAY_LEAF
    leaf.mkdir(exist_ok=True)
    undo.callback(_remove, leaf)
    undo.callback(_move_all, leaf, own)
    _move_all(own, leaf)
    _switch(own, "+", missing)
    undo.callback(_switch, own, "-", missing)


def _move_all(source: Path, target: Path) -> None:
    for _ in range(10):  # a process may fork while the others move
        for pid in _members(source):
            with suppress(ProcessLookupError):  # it has just ended
                _write(target / "cgroup.procs", pid)


def _members(cgroup: Path) -> set[int]:
    return set(map(int, (cgroup / "cgroup.procs").read_text().split()))


def _switch(cgroup: Path, sign: str, controllers: Set[str]) -> None:
    if controllers:
        _write(cgroup / "cgroup.subtree_control", " ".join(sign + name for name in controllers))


def _make_locked(parent: Path, undo: ExitStack) -> Path:
    while True:
        directory = parent / f"towline-{secrets.token_hex(6)}"
        directory.mkdir()
        # A gateway that starts at this moment may sweep it away before it is locked.
        with suppress(FileNotFoundError, BlockingIOError):
            _lock(directory, undo)
            if directory.exists():
                undo.callback(_remove, directory)
                return directory


def _sweep(parent: Path) -> None:
    """Remove the trees of gateways that were killed. A live one holds the lock on its own."""
    for directory in parent.iterdir():
        if _TREE_NAME.fullmatch(directory.name):
            with suppress(OSError), ExitStack() as held:
                _lock(directory, held)
                _remove(directory)


def _lock(directory: Path, held: ExitStack) -> None:
    lock = os.open(directory, os.O_RDONLY)
    held.callback(os.close, lock)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(cgroup: Path) -> bool:
    """Remove a cgroup and those below it. Return False if one still holds a process."""
    try:
        with suppress(OSError):  # most have none below, and are spared the walk
            cgroup.rmdir()
        for directory, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(directory)
    except OSError as error:
        return error.errno != errno.EBUSY
    return True


def _write(file: Path, value: object) -> None:
    descriptor = os.open(file, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)
