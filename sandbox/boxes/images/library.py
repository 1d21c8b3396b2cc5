"""The images that sessions can have: those in the store, and those that they may pull."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from weakref import WeakValueDictionary

import anyio
from anyio.to_thread import run_sync

from sandbox.boxes.disk.in_box.usage import sample
from sandbox.boxes.images.names import IMAGE_ID, matches, normalize
from sandbox.boxes.images.settings import ImageSettings
from sandbox.boxes.images.store import Image, ImageStore
from sandbox.concurrency.background import import_off_loop
from sandbox.context import report_progress
from schemas.errors import NotPermitted, OverLimit, ToolError, Unavailable

logger = logging.getLogger(__name__)

_MB = 1024 * 1024
_PULLS_AT_ONCE = 4
_NAMES_LISTED = 20


class ImageLibrary:
    """One gateway's way to the store.

    What sessions pull is a cache: past its size, the images that were used longest ago go.
    """

    def __init__(self, store: ImageStore, settings: ImageSettings, reserve_mb: int) -> None:
        self.store = store
        self._settings, self._reserve_mb = settings, reserve_mb
        self._pulls = anyio.Semaphore(_PULLS_AT_ONCE)
        self._name_locks = WeakValueDictionary[str, anyio.Lock]()

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[Image]:
        """Yield an image, which is pulled if need be. It can't be removed while the block lasts."""
        with closing(await self._open(name) or await self._pull(name)) as image:
            yield image

    async def id_of(self, name: str) -> str | None:
        """The id that a name now stands for, if it is in the store."""
        with suppress(ToolError):
            if image := await self._open(name):
                image.close()
                return image.id
        return None

    def describe(self) -> str:
        """What `towline doctor` says of images."""
        ids = self.store.ids
        if ids.limitation:
            return f"images: only root, so chown, su, adduser and apt-get fail. {ids.limitation}"
        return f"images: with root and {ids.count - 1:,} other users, from id {ids.host_ids[0]}"

    async def _open(self, name: str) -> Image | None:
        try:
            return await run_sync(self.store.open, name)
        except OSError as error:
            raise Unavailable(f"The image store can't be read: {error}") from None

    async def _pull(self, name: str) -> Image:
        settings = self._settings
        if IMAGE_ID.fullmatch(name) or not (
            name == settings.image or matches(name, settings.images)
        ):
            raise await run_sync(self._refusal, name)
        await import_off_loop("sandbox.boxes.images.intake")
        from sandbox.boxes.images.intake import Intake

        lock = self._name_locks.setdefault(normalize(name), anyio.Lock())
        if lock.locked() or not self._pulls.value:
            await report_progress(f"Waiting for {name}")
        async with lock:
            if image := await self._open(name):
                return image
            async with self._pulls:
                room = await run_sync(self._trim_cache)
                max_bytes = min(settings.max_image_mb * _MB, room)
                intake = Intake(self.store, settings, self._reserve_mb, max_bytes, report_progress)
                logger.info("Pulled %s as %s", name, await intake.pull(name, is_cached=True))
            if not (image := await self._open(name)):
                raise Unavailable(f"{name} was removed as soon as it was pulled. Try again.")
        with anyio.CancelScope(shield=True), suppress(ToolError, OSError):
            await run_sync(self._trim_cache)
        return image

    def _trim_cache(self) -> int:
        """Bring what sessions have pulled within the cache's size, and return that size."""
        store = self.store
        store.collect()
        most = min(self._settings.image_cache_mb * _MB, sample(str(store.folder)).size // 2)
        for name in store.names():
            if name.is_cached and self._cached_bytes() > most:
                with suppress(ToolError):  # it is in use
                    store.remove(name.name)
                    logger.info("Removed %s, to make room for another image", name.name)
            elif name.is_cached:
                break
        if self._cached_bytes() > most:
            raise OverLimit(
                "The images that sessions have pulled fill their room "
                "(box.providers.bubblewrap.image_cache_mb), and all are in use."
            )
        return most

    def _cached_bytes(self) -> int:
        """The size of the layers that belong to no image of the operator's."""
        store = self.store
        kept = set().union(*(store.layers_of(n.id) for n in store.names() if not n.is_cached))
        return sum(layer.size for digest, layer in store.layers().items() if digest not in kept)

    def _refusal(self, name: str) -> NotPermitted:
        # What other sessions have pulled is not told.
        stored = sorted(each.name for each in self.store.names() if not each.is_cached)
        choices = [*stored, *self._settings.images]
        listed = ", ".join(choices[:_NAMES_LISTED]) + (", …" if choices[_NAMES_LISTED:] else "")
        return NotPermitted(
            f"There is no image {name[:200]!r}. An operator can add it with `towline image pull`, "
            "or allow it in box.providers.bubblewrap.images."
            + (f" Choose from: {listed}." if choices else "")
        )
