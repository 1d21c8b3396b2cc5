"""The files of one running box: starting it from stored ones, and capturing what it has changed."""

import errno
import hashlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from sandbox.boxes.bundle import compile_in_thread
from sandbox.boxes.checkpoints.in_box import archive, layers, links, pause
from sandbox.boxes.checkpoints.locks import ITEM_NUMBERS, Holds
from sandbox.boxes.checkpoints.records import Checkpoint, Files, OwnerFolder, item_size
from sandbox.boxes.checkpoints.store import Store
from sandbox.boxes.checkpoints.workspace import Workspace
from sandbox.boxes.errors import BoxError, BoxLost
from sandbox.boxes.images.names import split_name
from sandbox.boxes.options import BoxOptions, LimitsOptions
from sandbox.boxes.providers.base import Place, Provider
from sandbox.owner import Owner
from schemas.config import MIB
from schemas.errors import InvalidParams, OverLimit, ToolError, Unavailable

Origin = Checkpoint | Workspace

#: A stack of this many layers has some merged before it gets another.
MAX_LAYERS = 16
#: A chain of archives starts anew when it is this long, or has outgrown its first by this much.
MAX_ARCHIVES, _ARCHIVES_SLACK = 500, 64 * MIB
#: What a merge costs beside its bytes. Else small layers would merge at every other step.
_MERGE_BYTES = MIB
_ATTEMPTS = 3


class _Disturbed(Exception):
    """A program ran while the box's files were being read."""


class BoxFiles:
    """What one box started with, and what its latest checkpoint holds.

    Args:
        origin: What it starts from, with the owner of that. None for a new box.
    """

    _place: Place
    #: What it started with.
    _base: Files

    def __init__(self, store: Store, origin: tuple[Owner, Origin] | None = None) -> None:
        #: Held while a checkpoint is made. Calls wait for it, so that no program starts meanwhile.
        self.lock = anyio.Lock(fast_acquire=True)
        #: Words for what forks of its latest checkpoint won't get.
        self.not_saved: list[str] = []
        self._store, self._origin = store, origin
        self._holds: Holds | None = None
        self._folder: OwnerFolder | None = None
        #: The latest checkpoint's layers, and the key of its scan. The layers aren't held, so that
        #: deleting checkpoints frees their room. If they have gone, the next one is made in full.
        self._latest: tuple[tuple[str, ...], str] | None = None
        #: The directory in which the copier keeps this box's scans.
        self._scans: Path | None = None
        self._workspace = origin[1] if origin and isinstance(origin[1], Workspace) else None

    @asynccontextmanager
    async def open(self, provider: Provider, options: BoxOptions) -> AsyncIterator[Place]:
        """Have the provider make a place, on the origin's image and layers."""
        try:
            files, opening = await self._opening(provider, options)
            async with opening as self._place:
                image = self._place.image
                if files:
                    _check_image(files, image)
                name = options.image or provider.default_image
                self._base = files or Files(provider=provider.name, image=name)
                self._base = replace(self._base, provider=provider.name, image_id=image)
                if self._workspace:
                    await self._keep_as(self._workspace, provider, options)
                yield self._place
        finally:
            if self._holds:
                self._holds.drop()

    async def fill(self) -> None:
        """Once the supervisor answers: unpack the origin's archives, or mend its hard links."""
        place, base = self._place, self._base
        if place.own_mounts is not None:
            await place.link.call(archive.note_image, list(place.own_mounts))
        if base.links:
            await compile_in_thread(links.__name__)
            await place.link.call(links.link_again, list(map(list, base.links)))
        if base.overlay or not base.layers:
            return
        assert self._folder
        key = secrets.token_hex(8)
        await compile_in_thread(archive.__name__)
        with place.link.open(archive.restore, *self._tree, key) as channel:
            with (
                suppress(anyio.BrokenResourceError),
                self._store.translate_errors(),
            ):  # `result` says why
                for layer in base.layers:
                    path = self._folder.items / layer / "archive"
                    async with await anyio.open_file(path, "rb") as file:
                        while data := await file.read(MIB):
                            await channel.send(data)
                await channel.send_eof()
            await channel.result()
        self._latest = base.layers, key

    async def capture(self, folder: OwnerFolder, holds: Holds) -> Files:
        """Store the box's files as they are now. Their layers are added to `holds`."""
        has_layers = self._place.is_overlay or not await self._store.provider.layers_problem()
        capture = self._capture_layer if has_layers else self._capture_archive
        async with self.lock:
            for _ in range(_ATTEMPTS):
                with suppress(_Disturbed):
                    return await capture(folder, holds)
        raise ToolError("The box's programs would not stay paused for a checkpoint. Try again.")

    async def keep_latest(self) -> None:
        """In a workspace, let later sessions build on the latest layers, which are safe on disk."""
        if self._workspace and self._latest and self._scans:
            stack, key = self._latest
            await anyio.to_thread.run_sync(self._workspace.keep_scan, stack, self._scans / key)

    async def _opening(
        self, provider: Provider, options: BoxOptions
    ) -> tuple[Files | None, AbstractAsyncContextManager[Place]]:
        if self._origin is None:
            return None, provider.open(options)
        owner, origin = self._origin
        folder, files, top = await self._store.folder(owner), origin.files, None
        if files:
            _check_fit(files, provider, options)
            await self._hold(folder).add(files.layers)
            options = replace(options, image=files.image or "")
        if isinstance(origin, Workspace):
            top, wanted = origin.top, options.limits_within(provider.config.limits).disk_mb
            disk_mb = min(wanted, await origin.allowed_bytes() // MIB + 1)
            limits = replace(options.limits or LimitsOptions(), disk_mb=disk_mb)
            options = replace(options, limits=limits)
        stack = files.layers if files and files.overlay else ()
        image_id = files.image_id if files else None
        if not stack and not top:
            return files, provider.reopen(options, image_id)
        options = replace(options, image=image_id or options.image)
        lowers = [folder.items / layer / "files" for layer in reversed(stack)]
        return files, provider.open_layers(lowers, top, options)

    async def _keep_as(self, workspace: Workspace, provider: Provider, options: BoxOptions) -> None:
        await workspace.note_start(replace(self._base, overlay=provider.overlay_prefix))
        disk = self._place.limits.checked_disk
        assert disk and not self._place.monitor
        disk.used = workspace.size  # or it could grow without end, by a little in each session
        limit = options.limits_within(provider.config.limits).disk_mb * MIB
        self._place.monitor = partial(workspace.keep_to_quota, disk, limit)

    def _hold(self, folder: OwnerFolder) -> Holds:
        """What the box itself holds, until it ends."""
        self._folder, self._holds = folder, self._holds or self._store.holds(folder)
        return self._holds

    @property
    def _tree(self) -> tuple[str, list[str]]:
        return self._place.scratch or "/", list(self._place.own_mounts or ())

    async def _begin(self, folder: OwnerFolder, holds: Holds) -> tuple[tuple[str, ...], str]:
        """Hold and return the latest checkpoint's layers, with its key. Nothing if it has gone."""
        if self._latest is None:
            return (), ""
        stack = self._latest[0]
        await holds.add(stack)
        exist = await anyio.to_thread.run_sync(
            lambda: all((folder.items / layer).exists() for layer in stack)
        )
        return self._latest if exist else ((), "")

    async def _capture_layer(self, folder: OwnerFolder, holds: Holds) -> Files:
        store, place, key = self._store, self._place, secrets.token_hex(8)
        overlay = store.provider.overlay_prefix
        if place.link.loss:  # then nothing would let go of what it holds from here on
            raise BoxLost(place.link.loss)
        scans = self._scans = self._scans or await self._start_scans(folder)
        stack, since = await self._begin(folder, holds)
        linked: list[list[bytes]] = []

        async def copy(layer: Path, room: int) -> int:
            nonlocal stack, linked
            assert place.changes
            await compile_in_thread(pause.__name__)
            with place.link.open(pause.pause) as paused:
                size, is_since, linked, self.not_saved = await store.call(
                    layers.capture,
                    str(place.changes),
                    str(layer / "files"),
                    str(scans),
                    since=since,
                    key=key,
                    overlay=overlay,
                    has_marks=place.is_overlay,
                    mapped=await paused.message(list[bytes]),
                    room=room,
                )
                await paused.send_eof()
                if not await paused.result():
                    raise _Disturbed
            if not is_since:
                stack = self._base.layers if self._base.overlay else ()
            return size

        async with store.copy_slot(folder):
            new = await self._new_layer(folder, holds, copy)
            await holds.add(stack)
            while new and len(stack) >= MAX_LAYERS:
                stack = await self._merge_some(stack, folder, holds)
        self._latest = (*stack, *new), key
        return replace(
            self._base, layers=self._latest[0], overlay=overlay, links=tuple(map(tuple, linked))
        )

    async def _start_scans(self, folder: OwnerFolder) -> Path:
        scans = await self._store.new_item(folder, self._hold(folder))
        if self._workspace:
            key = secrets.token_hex(8)
            stack = await anyio.to_thread.run_sync(self._workspace.recall_scan, scans / key)
            self._latest = None if stack is None else (stack, key)
        return scans

    async def _capture_archive(self, folder: OwnerFolder, holds: Holds) -> Files:
        link, key = self._place.link, secrets.token_hex(8)
        chain, since = await self._begin(folder, holds)
        sizes = list(map(item_size, chain))
        if len(chain) >= MAX_ARCHIVES or sum(sizes[1:]) > sum(sizes[:1]) + _ARCHIVES_SLACK:
            chain, since = (), archive.NEW

        async def receive(layer: Path, room: int) -> int:
            await compile_in_thread(archive.__name__)
            size = 0
            with link.open(archive.save, *self._tree, since, key) as channel:
                async with await anyio.open_file(layer / "archive", "wb") as file:
                    while frame := await channel.next_frame():
                        size += len(frame[1])
                        if size > room:
                            raise BoxError("It is too large.", errno.EFBIG)
                        await file.write(frame[1])
                if not await channel.result():
                    raise _Disturbed
            return size

        self._latest = (*chain, *await self._new_layer(folder, holds, receive)), key
        return replace(self._base, layers=self._latest[0], overlay="")

    async def _new_layer(
        self,
        folder: OwnerFolder,
        holds: Holds,
        fill: Callable[[Path, int], Awaitable[int]],
        number: int | None = None,
    ) -> tuple[str, ...]:
        """Make and hold a layer, unless it would be empty.

        Args:
            fill: Is given a new item and the room for it. It returns the size, or fails with EFBIG.
        """
        store = self._store
        item = await store.new_item(folder, holds)

        def begin() -> tuple[int, str]:
            item.mkdir(parents=True)
            return store.room(folder)

        room, refusal = await anyio.to_thread.run_sync(begin)
        try:
            size = await fill(item, room)
        except BoxError as error:
            if error.errno == errno.EFBIG:
                raise OverLimit(refusal) from None
            raise
        if not size:
            return ()
        return (await anyio.to_thread.run_sync(store.finish_item, folder, item.name, size, number),)

    async def _merge_some(
        self, stack: tuple[str, ...], folder: OwnerFolder, holds: Holds
    ) -> tuple[str, ...]:
        """Return a shorter stack that shows the same. Forks of one checkpoint share the result."""
        store, (start, end) = self._store, best_to_merge(list(map(item_size, stack)))
        parts = [str(folder.items / layer / "files") for layer in stack[start:end]]
        number = int(hashlib.sha256(" ".join(parts).encode()).hexdigest(), 16) % ITEM_NUMBERS

        async def merge(layer: Path, room: int) -> int:
            overlay = store.provider.overlay_prefix
            return await store.call(layers.merge, parts, str(layer / "files"), overlay, room)

        await holds.add([folder.item_name(number)])
        async with store.merging.setdefault(number, anyio.Lock()):
            found = await anyio.to_thread.run_sync(store.inventory(folder).find, number)
            merged = (found,) if found else await self._new_layer(folder, holds, merge, number)
        await holds.add(merged)  # under its true name, by which it will be collected
        return (*stack[:start], *merged, *stack[end:])


def best_to_merge(sizes: list[int]) -> tuple[int, int]:
    """The start and end of the run of layers that is cheapest to copy for each layer that it saves.

    A run that is mostly one layer comes last. So each time that a byte is copied, its layer grows
    by half, and no byte is copied often.
    """

    def cost(run: tuple[int, int]) -> tuple[bool, float]:
        chosen = sizes[run[0] : run[1]]
        return 3 * max(chosen) > 2 * sum(chosen), (sum(chosen) + _MERGE_BYTES) / (len(chosen) - 1)

    count = len(sizes)
    return min(((a, b) for a in range(count) for b in range(a + 2, count + 1)), key=cost)


def _check_image(files: Files, image_id: str | None) -> None:
    """Raise unless the files were saved on this image, as far as their record tells."""
    if files.image_id not in (None, image_id):
        raise Unavailable(
            f"These files were saved on the image {files.image_id}, which has gone: "
            f"{files.image} is now another. Put that image back."
        )
    if image_id and files.layers and not files.image:
        raise Unavailable("These files were saved on another image than boxes now get.")


def _check_fit(files: Files, provider: Provider, options: BoxOptions) -> None:
    """Raise unless a box with these options can start with these files here."""
    known = [split_name(name) for name in (files.image, files.image_id) if name]
    if options.image and split_name(options.image) not in known:
        theirs = f"the image {files.image!r}" if files.image else "no image"
        raise InvalidParams(f"These files were saved with {theirs}. Leave `image` out.")
    if files.layers and files.provider != provider.name:
        raise Unavailable(
            f"These files were saved on the {files.provider} provider, and boxes now come from "
            f"{provider.name}."
        )
    files.check_overlay(provider.overlay_prefix)
