"""The directories on the host's disk that hold boxes' files.

STORAGE/boxes/towline-box-ID/     all the boxes of one gateway; locked for as long as it lives
STORAGE/boxes/towline-box-ID/N/   one box: its root directory, or the top of its layers
"""

import itertools
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from sandbox.boxes.detached import start_detached
from sandbox.boxes.disk.enforcement import GRACE_BYTES, DiskRules
from sandbox.boxes.disk.guard import DiskGuard
from sandbox.boxes.disk.in_box.usage import FILE_BYTES
from sandbox.boxes.disk.project_quota import ProjectQuotas
from sandbox.boxes.linux.resource_group import ResourceGroup
from sandbox.boxes.supervisor.scratch import (
    make_scratch,
    new_scratch_path,
    remove_tree,
    sweep_scratch,
)
from sandbox.config import ConfigFile
from schemas.config import MIB
from schemas.errors import OverLimit, Unavailable

_JANITOR = Path(__file__).with_name("janitor.py")


class BoxDisks:
    """One gateway's folder of boxes. Making and closing it block.

    Making it also deletes the folders that dead gateways have left.

    Args:
        ids: The user and group that boxes run as, if not the gateway's own.
        prefix: What lets a command read and delete the files of every user in a box.
    """

    def __init__(
        self, file: ConfigFile, storage: Path, ids: tuple[int, int] | None, prefix: list[str]
    ) -> None:
        self._ids, self._prefix = ids, prefix
        self._disk_mb = file.config.box.limits.disk_mb
        self._numbers = itertools.count(1)
        parent = storage / "boxes"
        parent.mkdir(parents=True, exist_ok=True)
        sweep_scratch(str(parent), prefix)
        self.folder = Path(new_scratch_path(str(parent.resolve())))
        self._lock = make_scratch(str(self.folder))
        self._janitor = start_detached(_JANITOR, self.folder, prefix, [self._lock])
        if ids:
            os.chown(self.folder, -1, ids[1])
            self.folder.chmod(0o710)

        self._quotas = ProjectQuotas.detect(self.folder)
        self._reserve = file.config.storage.reserve_mb * MIB
        self._writes_elsewhere = any(mount.writable for mount in file.config.box.mounts)
        rules = self._rules(self._disk_mb)
        self.guard = DiskGuard(self.folder, rules, prefix, has_quotas=bool(self._quotas))

    def close(self) -> None:
        """Delete the whole folder, and wait until that is done."""
        self._janitor.communicate()
        if self.folder.exists():
            remove_tree(str(self.folder), self._prefix)
        os.close(self._lock)

    def describe(self) -> list[str]:
        """What `towline doctor` says of the disk."""
        means = "project quota" if self.guard.has_quotas else "periodic checks"
        reserve_mb = self.guard.host.reserve // MIB
        return [
            f"disk: {self._disk_mb} MB, by {means}",
            f"files are in {self.folder.parent}, where {reserve_mb} MB stay free",
        ]

    def ulimit_options(self, disk_mb: int) -> list[str]:
        """What bash's `ulimit` must set in a new box."""
        largest = self._rules(disk_mb).largest_file
        return [f"-S -f {largest // 1024}"] if largest else []

    @asynccontextmanager
    async def root_for(
        self, group: ResourceGroup, disk_mb: int, kept: Path | None = None
    ) -> AsyncIterator[Path]:
        """Yield an empty directory for a box. End its processes before leaving the block.

        Args:
            kept: A directory to use instead. It is held to the limit too, but never deleted.
        """
        if not await self.guard.has_room_for_another():
            raise OverLimit(
                f"The disk that holds {self.folder.parent} is down to its reserve "
                "(storage.reserve_mb). Try again when other sessions have ended."
            )
        root, rules = kept or self.folder / str(next(self._numbers)), self._rules(disk_mb)
        try:
            if not kept:
                await anyio.to_thread.run_sync(self._make, root, rules.size)
        except OSError as error:
            raise Unavailable(f"The box's directory could not be made: {error}") from None
        try:
            with self.guard.watching(root, group, rules, is_kept=bool(kept)) as disk:
                limits = group.limits
                limits.disk_mb, limits.files = disk_mb, rules.size // FILE_BYTES
                limits.checked_disk = disk
                yield root
        finally:
            with anyio.CancelScope(shield=True):
                if not kept:
                    await anyio.to_thread.run_sync(self._remove, root)

    def _rules(self, disk_mb: int) -> DiskRules:
        size = disk_mb * MIB
        # One file could pass so small a limit between two checks. But this bounds every file that
        # the box writes, and a mount's are outside its disk.
        caps_files = size <= GRACE_BYTES and not self._writes_elsewhere and not self._quotas
        largest_file = size if caps_files else None
        return DiskRules(size=size, reserve=self._reserve, largest_file=largest_file)

    def _make(self, root: Path, size: int) -> None:
        root.mkdir(0o755)
        if self._quotas:
            self._quotas.assign(root, size, size // FILE_BYTES)
        if self._ids:
            os.chown(root, *self._ids)

    def _remove(self, root: Path) -> None:
        assert self._janitor.stdin
        try:
            os.write(self._janitor.stdin.fileno(), f"{root.name}\n".encode())
        except BrokenPipeError:  # somebody has killed the janitor
            remove_tree(str(root), self._prefix)
