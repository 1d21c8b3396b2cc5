"""The store that all of a gateway's sessions share: its items, quotas and two helper processes."""

import errno
import itertools
import logging
import os
import secrets
import subprocess
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload
from weakref import WeakValueDictionary

import anyio

from sandbox.boxes.bundle import LOADER_ARGV, bundle
from sandbox.boxes.checkpoints import collector
from sandbox.boxes.checkpoints.in_box import layers
from sandbox.boxes.checkpoints.inventory import Inventory
from sandbox.boxes.checkpoints.locks import ITEM_NUMBERS, Holds, Locks
from sandbox.boxes.checkpoints.records import (
    Checkpoint,
    Files,
    OwnerFolder,
    item_number,
    store_path,
)
from sandbox.boxes.detached import start_detached
from sandbox.boxes.disk.durability import sync
from sandbox.boxes.errors import BoxError, BoxLost
from sandbox.boxes.link import AsyncFunction, Link
from sandbox.boxes.linux.local_process import run_locally
from sandbox.boxes.providers.base import Provider
from sandbox.concurrency.background import Background
from sandbox.owner import Owner
from schemas.config import MIB, StorageConfig
from schemas.errors import OverLimit, ToolError, Unavailable

if TYPE_CHECKING:
    from sandbox.boxes.checkpoints.holder import Holder

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

#: What an item counts for at least, so that a quota bounds their number too.
_SMALLEST_ITEM = 16 * 1024
#: Seconds to gather owners, so that sessions which end together share one collection.
_GATHER_SECONDS = 0.05
#: How many boxes may be copied at once, of one owner and in all. Each has its scans in memory.
MAX_OWNER_COPIES, MAX_COPIES = 4, 16


class Store:
    """The checkpoints and workspaces of all owners. It touches no disk until one is wanted.

    Args:
        get_provider: Waits until the provider has been chosen.
    """

    #: These are set once it is open.
    provider: Provider
    locks: Locks

    _background: Background

    def __init__(
        self, config: StorageConfig, get_provider: Callable[[], Awaitable[Provider]]
    ) -> None:
        #: The checkpoints that sessions here have made or found, by owner and id, and who they are.
        self.held: dict[Owner, dict[str, tuple[Checkpoint, set[Holder]]]] = {}
        #: Keeps two forks from making the same merged layer at once.
        self.merging: WeakValueDictionary[int, anyio.Lock] = WeakValueDictionary()
        self._config, self._get_provider = config, get_provider
        self._is_open = False
        self._opening = anyio.Lock(fast_acquire=True)
        self._collector: subprocess.Popen[bytes] | None = None
        self._collecting = threading.Lock()
        #: By owner: the items to offer to the collector, or None for all.
        self._due: dict[str, tuple[OwnerFolder, set[str] | None]] = {}
        self._inventories: dict[Path, Inventory] = {}
        #: Linux joins adjacent locks into one, and looks through them all each time it takes one.
        self._numbers = itertools.count(secrets.randbelow(ITEM_NUMBERS // 2))
        self._copies = anyio.Semaphore(MAX_COPIES, fast_acquire=True)
        self._owner_copies: WeakValueDictionary[str, anyio.Semaphore] = WeakValueDictionary()
        self._copier: Link | None = None
        self._starting_copier = anyio.Lock(fast_acquire=True)

    def holder(self, owner: Owner) -> "Holder":
        """A new session's way to what its owner has stored."""
        from sandbox.boxes.checkpoints.holder import Holder

        return Holder(self, owner)

    def start(self, background: Background) -> None:
        self._background = background
        background.start(self._sweep)

    async def aclose(self) -> None:
        """Wait until what this gateway's sessions held has been deleted."""
        if self._is_open:
            self.locks.close()
            await anyio.to_thread.run_sync(self._stop_collector)

    async def folder(self, owner: Owner) -> OwnerFolder:
        """Open the store if need be, and return an owner's part of it."""
        if not self._is_open:
            async with self._opening:
                if not self._is_open:
                    self.provider = await self._get_provider()
                    with self.translate_errors():
                        await anyio.to_thread.run_sync(self._open)
        return OwnerFolder(self.provider.storage, owner)

    def holds(self, folder: OwnerFolder) -> Holds:
        """New holds on an owner's items, which are collected if unused once these are dropped."""
        return Holds(self.locks, partial(self.collect_soon, folder))

    def inventory(self, folder: OwnerFolder) -> Inventory:
        return self._inventories.setdefault(folder.items, Inventory(folder.items))

    async def new_item(self, folder: OwnerFolder, holds: Holds) -> Path:
        """Choose and hold a new item. It counts for nothing until `finish_item`.

        The caller makes the directory, and any above it, in the thread that it needs anyway.
        """
        item = folder.item_name(next(self._numbers))
        await holds.add([item])
        return folder.items / item

    def finish_item(
        self, folder: OwnerFolder, item: str, size: int, number: int | None = None
    ) -> str:
        """Count an item in its owner's quota, and return its new name. This blocks.

        It is counted before the check, so that two at once can't both have the last of the room.
        """
        finished = folder.item_name(number or item_number(item), max(size, _SMALLEST_ITEM))
        try:
            os.rename(folder.items / item, folder.items / finished)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # or else another gateway has merged the same layers
                raise
        self.inventory(folder).add(finished)
        self.room(folder)
        return finished

    def quota_left(self, folder: OwnerFolder) -> tuple[int, str]:
        """The bytes that an owner may add, and what to say when they are used up. This blocks."""
        own, together = self.inventory(folder).usage(folder.key)
        config = self._config
        token_mb = config.max_token_mb or 10 * config.max_owner_mb
        cure = "Delete some checkpoints or workspaces, or files in the box."
        return min(
            (
                config.max_owner_mb * MIB - own,
                f"An owner may store {config.max_owner_mb} MB (storage.max_owner_mb). {cure}",
            ),
            (
                token_mb * MIB - together,
                f"A token's owners may store {token_mb} MB in all (storage.max_token_mb). {cure}",
            ),
        )

    def room(self, folder: OwnerFolder) -> tuple[int, str]:
        """Like `quota_left`, within the disk's reserve too. Raises OverLimit if there is none."""
        disk = os.statvfs(store_path(self.provider.storage))
        reserve = min(self._config.reserve_mb * MIB, disk.f_blocks * disk.f_frsize // 10)
        room, refusal = min(
            self.quota_left(folder), (disk.f_bavail * disk.f_frsize - reserve, _DISK_IS_FULL)
        )
        if room < 0:
            raise OverLimit(refusal)
        return room, refusal

    @asynccontextmanager
    async def copy_slot(self, folder: OwnerFolder) -> AsyncIterator[None]:
        """Wait until one more of an owner's boxes may be copied, and count it for the block."""
        own = anyio.Semaphore(MAX_OWNER_COPIES, fast_acquire=True)
        async with self._owner_copies.setdefault(folder.key, own), self._copies:
            yield

    async def make_durable(self, folder: OwnerFolder, files: Files | None) -> None:
        """Wait until layers are safely on disk."""
        if files is None:
            return
        items = [folder.items / layer for layer in files.layers]
        if files.overlay:
            await self.call(layers.sync, list(map(str, items)))
        else:
            await anyio.to_thread.run_sync(sync, *[item / "archive" for item in items] + items)

    @overload
    async def call(
        self, function: AsyncFunction[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an in-box function in the copier: a process with rights over what boxes wrote."""
        async with self._starting_copier:
            if self._copier is None or self._copier.loss:
                await anyio.to_thread.run_sync(bundle, layers.main)
                started = anyio.Event()
                self._background.start(self._run_copier, started)
                await started.wait()
        if self._copier is None:
            raise Unavailable("The process that copies files could not start. See the log.")
        try:
            return await self._copier.call(function, *args, **kwargs)
        except BoxLost:
            raise ToolError("The process that copies files has ended. Try again.") from None

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn the kernel's refusals into errors for the caller."""
        try:
            yield
        except (OSError, BoxError) as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OverLimit(_DISK_IS_FULL) from None
            if isinstance(error, BoxError):
                raise
            logger.warning("The store of checkpoints failed: %s", error)
            raise Unavailable(f"The storage folder can't be used: {error.strerror}.") from None

    async def collect(self, folder: OwnerFolder, items: Iterable[str] | None = None) -> None:
        """Delete the unused among some of an owner's items, or by default among all.

        They have left its quota when this returns.
        """
        await anyio.to_thread.run_sync(self._ask_collector, folder, items)

    def collect_soon(self, folder: OwnerFolder, items: Iterable[str] | None = None) -> None:
        if not self._due:
            self._background.start(self._collect_due)
        _, due = self._due.setdefault(folder.key, (folder, set()))
        if items is None:
            self._due[folder.key] = folder, None
        elif due is not None:
            due.update(items)

    async def _collect_due(self) -> None:
        await anyio.sleep(_GATHER_SECONDS)
        due, self._due = self._due, {}
        for folder, items in due.values():
            await self.collect(folder, items)

    async def _sweep(self) -> None:
        """Collect what a crash of the host has left."""
        with suppress(ToolError):
            provider = await self._get_provider()
            if await anyio.Path(store_path(provider.storage)).exists():
                await self.folder(Owner(""))

    def _open(self) -> None:
        path = store_path(self.provider.storage)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)  # boxes can make set-uid programs
        self.locks = Locks(path)
        self._start_collector()
        self._is_open = True

    def _start_collector(self) -> "subprocess.Popen[bytes]":
        path, rights = store_path(self.provider.storage), self.provider.file_rights
        self._collector = start_detached(Path(collector.__file__), path, rights)
        return self._collector

    def _ask_collector(self, folder: OwnerFolder, items: Iterable[str] | None) -> None:
        inventory = self.inventory(folder)
        with self._collecting:
            items = inventory.list_anew(folder.key) if items is None else items
            # Ours are left out, as the kernel looks through all locks each time that one is tried.
            items = [item for item in items if not self.locks.has(item_number(item))]
            line = " ".join([folder.token, folder.key, *items])
            for _ in range(2):  # somebody may have killed it
                process = self._collector or self._start_collector()
                assert process.stdin and process.stdout
                with suppress(BrokenPipeError):
                    process.stdin.write(f"{line}\n".encode())
                    process.stdin.flush()
                    if discarded := process.stdout.readline():
                        inventory.remove(discarded.decode().split())
                        break
                process.communicate()
                self._collector = None

    def _stop_collector(self) -> None:
        with self._collecting:
            if self._collector:
                self._collector.communicate()

    async def _run_copier(self, started: anyio.Event) -> None:
        self._copier = None
        argv = [*self.provider.file_rights, *LOADER_ARGV, "towline-copier"]
        try:
            async with run_locally(argv, exit_timeout=1) as process:
                self._copier = Link(process.stream, main=layers.main)
                started.set()
                await self._copier.run()
        finally:
            started.set()


_DISK_IS_FULL = (
    "The disk of the storage folder is full, or down to its reserve (storage.reserve_mb). "
    "What was saved before is safe."
)
