"""Workspaces: the top layer of a box, kept under a name for one session at a time."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from sandbox.boxes.checkpoints.in_box import layers
from sandbox.boxes.checkpoints.locks import ITEM_NUMBERS, RETRY_SECONDS
from sandbox.boxes.checkpoints.records import (
    Checkpoint,
    Files,
    OwnerFolder,
    WorkspaceRecord,
    item_number,
    item_size,
    name_key,
)
from sandbox.boxes.checkpoints.store import Store
from sandbox.boxes.disk.durability import sync
from sandbox.boxes.limits import CheckedDisk
from schemas.config import MIB
from schemas.errors import InvalidParams, OverLimit, ToolError, Unavailable

logger = logging.getLogger(__name__)

#: What an empty workspace counts for.
_EMPTY_BYTES = 64 * 1024
_LOCK_ATTEMPTS = 5
_RECOUNT_SECONDS = 1
#: The file for `keep_scan`. A change to what a scan holds needs another name.
_SCAN = "scan-1"


class WorkspaceBusy(ToolError):
    """Another session holds the workspace. `holder` is the label that it gave."""

    def __init__(self, name: str, holder: str) -> None:
        super().__init__(f"The workspace {name[:200]!r} is held by the session {holder}.")
        self.holder = holder


@dataclass(frozen=True)
class WorkspaceInfo:
    name: str
    created: float
    #: Its bytes when it was last measured, with those of the checkpoint that it began with.
    size: int
    image: str | None
    holder: str | None


class Workspace:
    """An owner's workspace of some name, which need not exist yet."""

    #: Set while it is held.
    record: WorkspaceRecord

    def __init__(self, store: Store, folder: OwnerFolder, name: str) -> None:
        self.name = name
        self.is_held = False
        self._store, self._folder = store, folder
        self._key, self._lock = name_key(name), _lock_number(folder, name)

    @property
    def files(self) -> Files | None:
        return self.record.files

    @property
    def top(self) -> Path:
        return self._folder.items / self.record.top / "top"

    @property
    def size(self) -> int:
        """The bytes of its own changes, when they were last measured."""
        return _own_size(self.record)

    async def open(self, label: str, start_from: Checkpoint | None) -> None:
        if problem := await self._store.provider.layers_problem():
            raise Unavailable(
                f"Workspaces can't be used here. {problem} A named checkpoint keeps a session's "
                "files on every provider."
            )
        await self._acquire()
        try:
            with self._store.translate_errors():
                if record := await self._read():
                    self.record = record
                    # If a holder is still named, its gateway was killed before it could measure.
                    await (self._measure if record.holder else self._update)(holder=label)
                else:
                    self.record = WorkspaceRecord(
                        name=self.name, created=time.time(), files=None, top="", holder=label
                    )
                    async with self.replacing(start_from) as finish:
                        await finish()
        except BaseException:
            self._unlock()
            raise

    async def release(self) -> None:
        """Let go of it, once its box has been destroyed."""
        if self.is_held:
            try:
                with anyio.CancelScope(shield=True), self._store.translate_errors():
                    await self._measure(holder=None)
            except ToolError as error:
                logger.warning("A workspace's size could not be noted: %s", error)
            finally:
                self._unlock()

    @asynccontextmanager
    async def replacing(
        self, checkpoint: Checkpoint | None
    ) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Get ready to replace its files with a checkpoint's, or with none.

        It gives a function that does so at once, for when no box is running.
        """
        store, folder, files = self._store, self._folder, checkpoint.files if checkpoint else None
        if files and files.layers and not files.overlay:
            raise InvalidParams(
                f"That checkpoint is an archive, from the {files.provider} provider. "
                "A workspace can't start from one."
            )
        holds = store.holds(folder)

        async def finish() -> None:
            with store.translate_errors():
                await self._update(top=top, files=files, size=None)

        try:
            with store.translate_errors():
                item = await store.new_item(folder, holds)
                await store.make_durable(folder, files)
                top = await anyio.to_thread.run_sync(self._make_top, item, files)
            yield finish
        finally:
            holds.drop()
            store.collect_soon(folder)

    async def note_start(self, files: Files) -> None:
        """Remember what its first box started on."""
        if self.files is None:
            with self._store.translate_errors():
                await anyio.to_thread.run_sync(self._note_image, self.record.top, files)
                await self._update(files=files)

    def keep_scan(self, layers: tuple[str, ...], scan: Path) -> None:
        """Keep a named checkpoint's layers and scan, for later sessions to go on from.

        This blocks. It only saves them work, so it may fail.
        """
        draft = self.top.with_name(f"{_SCAN}.draft")
        with suppress(OSError):
            draft.write_bytes(b"%s\n%s" % (" ".join(layers).encode(), scan.read_bytes()))
            sync(draft)
            draft.replace(self.top.with_name(_SCAN))

    def recall_scan(self, scan: Path) -> tuple[str, ...] | None:
        """Write the scan that was kept, if any, and return its layers. This blocks."""
        try:
            layers, _, content = self.top.with_name(_SCAN).read_bytes().partition(b"\n")
        except FileNotFoundError:
            return None
        scan.parent.mkdir()
        scan.write_bytes(content)
        return tuple(layers.decode().split())

    async def allowed_bytes(self) -> int:
        """The most that its own changes may come to, by its owner's quota."""
        left, _ = await anyio.to_thread.run_sync(self._store.quota_left, self._folder)
        return self.size + max(left, 0)

    async def keep_to_quota(self, disk: CheckedDisk, limit: int) -> None:
        """While its box runs: count what it adds, and stop that when the quota is used up.

        Args:
            limit: What the box may use in any case.
        """
        while True:
            await anyio.sleep(_RECOUNT_SECONDS)
            has_changed = abs(disk.used - self.size) >= MIB
            if has_changed:
                await self._count(disk.used, self.record.holder)
            if has_changed or disk.full:
                await disk.resize(min(limit, await self.allowed_bytes()))

    async def delete(self) -> None:
        await self._acquire()
        try:
            with self._store.translate_errors():
                if not await anyio.to_thread.run_sync(
                    self._folder.remove, WorkspaceRecord, self._key
                ):
                    raise InvalidParams(f"There is no workspace {self.name[:200]!r}.")
        finally:
            self._unlock()
        await self._store.collect(self._folder)

    async def _acquire(self) -> None:
        # A listing has the lock for an instant, and a new holder has yet to write its label.
        for _ in range(_LOCK_ATTEMPTS):
            if self._store.locks.try_acquire(self._lock, exclusive=True):
                self.is_held = True
                return
            await anyio.sleep(RETRY_SECONDS)
        record = await self._read()
        raise WorkspaceBusy(self.name, (record and record.holder) or "that is just opening it")

    def _unlock(self) -> None:
        if self.is_held:
            self.is_held = False
            self._store.locks.release(self._lock)

    async def _read(self) -> WorkspaceRecord | None:
        return await anyio.to_thread.run_sync(self._folder.read, WorkspaceRecord, self._key)

    async def _update(self, **fields: object) -> None:
        record = replace(self.record, **fields)
        write = partial(self._folder.write, record, self._key, via=record.top, replace=True)
        try:
            await anyio.to_thread.run_sync(write)
        except OSError:
            # On a full disk it must still open, so that files can be deleted.
            if (record.top, record.files) != (self.record.top, self.record.files):
                raise
            return
        self.record = record

    async def _measure(self, holder: str | None) -> None:
        await self._count(await self._store.call(layers.measure, str(self.top)), holder)

    async def _count(self, size: int, holder: str | None) -> None:
        """Have its own changes count for this many bytes in its owner's quota."""
        store, folder, holds = self._store, self._folder, self._store.holds(self._folder)
        try:
            item = await store.new_item(folder, holds)
            counted = folder.item_name(item_number(item.name), size)
            await anyio.Path(item.with_name(counted)).mkdir()
            await self._update(size=counted, holder=holder)
        except OSError as error:
            logger.warning("A workspace's size could not be noted: %s", error)
        finally:
            holds.drop()
        await store.collect(folder)

    def _make_top(self, path: Path, files: Files | None) -> str:
        item = path.name
        (path / "top").mkdir(0o700, parents=True)
        self._note_image(item, files)
        try:
            return self._store.finish_item(self._folder, item, _EMPTY_BYTES)
        except OverLimit:
            if not self.record.top:
                raise
            return self._folder.item_name(item_number(item), _EMPTY_BYTES)  # a reset frees room

    def _note_image(self, item: str, files: Files | None) -> None:
        self._folder.note_image(item, files, f"the workspace {self.name}")
        path = self._folder.items / item
        sync(*path.iterdir(), path)


async def list_workspaces(store: Store, folder: OwnerFolder) -> list[WorkspaceInfo]:
    with store.translate_errors():
        records = await anyio.to_thread.run_sync(folder.read_all, WorkspaceRecord)
    found = []
    for record in records:
        lock = _lock_number(folder, record.name)
        if is_free := store.locks.try_acquire(lock):
            store.locks.release(lock)
        below, image = (record.files.layers, record.files.image) if record.files else ((), None)
        size = _own_size(record) + sum(map(item_size, below))
        holder = None if is_free else record.holder
        found.append(WorkspaceInfo(record.name, record.created, size, image, holder))
    return found


def _own_size(record: WorkspaceRecord) -> int:
    return item_size(record.size) if record.size else 0


def _lock_number(folder: OwnerFolder, name: str) -> int:
    return ITEM_NUMBERS + int(name_key(folder.key + name), 16) % ITEM_NUMBERS
