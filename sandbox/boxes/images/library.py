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
from sandbox.context import current_owner_key, report_progress
from schemas.config import MIB
from schemas.errors import NotPermitted, OverLimit, ToolError, Unavailable

logger = logging.getLogger(__name__)

_PULLS_AT_ONCE, _PULLS_FOR_AN_OWNER = 8, 4
_NAMES_LISTED = 20


class ImageLibrary:
    """One gateway's way to the store.

    What sessions pull is a cache: past its size, the images that were used longest ago go. Only an
    owner who has more than an equal share of it loses images, or is refused another.
    """

    def __init__(self, store: ImageStore, settings: ImageSettings, reserve_mb: int) -> None:
        self.store = store
        self._settings, self._reserve_mb = settings, reserve_mb
        self._pulls = anyio.Semaphore(_PULLS_AT_ONCE)
        self._pulls_by_owner = WeakValueDictionary[str, anyio.Semaphore]()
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
        owner = current_owner_key.get()
        own_pulls = self._pulls_by_owner.setdefault(owner, anyio.Semaphore(_PULLS_FOR_AN_OWNER))
        if lock.locked() or not (own_pulls.value and self._pulls.value):
            await report_progress(f"Waiting for {name}")
        async with lock:
            if image := await self._open(name):
                return image
            async with own_pulls, self._pulls:
                room = await run_sync(self._trim_cache, owner)
                max_bytes = min(settings.max_image_mb * MIB, room)
                intake = Intake(self.store, settings, self._reserve_mb, max_bytes, report_progress)
                logger.info("Pulled %s as %s", name, await intake.pull(name, owner=owner))
            if not (image := await self._open(name)):
                raise Unavailable(f"{name} was removed as soon as it was pulled. Try again.")
        with anyio.CancelScope(shield=True), suppress(ToolError, OSError):
            await run_sync(self._trim_cache, owner)
        return image

    def _trim_cache(self, owner: str) -> int:
        """Bring the cache within its size, for an owner who is pulling, and return that size."""
        store = self.store
        store.collect()
        most = min(self._settings.image_cache_mb * MIB, sample(str(store.folder)).size // 2)
        excessive = self._over_their_share(most, owner)
        for name in store.names():
            if name.is_cached and name.owner in excessive:
                with suppress(ToolError):  # it is in use
                    store.remove(name.name)
                    logger.info("Removed %s, to make room for another image", name.name)
                    excessive = self._over_their_share(most, owner)
        if owner in excessive:
            raise OverLimit(
                "The images that your sessions have pulled fill their room "
                "(box.providers.bubblewrap.image_cache_mb), and all are in use."
            )
        return most

    def _over_their_share(self, most: int, owner: str) -> set[str]:
        """The owners who must give way. There are none while the cache is within its size."""
        store = self.store
        held: dict[str, set[str]] = {owner: set()}
        operators: set[str] = set()
        for name in store.names():
            layers = held.setdefault(name.owner, set()) if name.is_cached else operators
            layers |= store.layers_of(name.id)
        stored = store.layers()

        def size(digests: set[str]) -> int:
            return sum(stored[digest].size for digest in (digests - operators) & stored.keys())

        if size(set().union(*held.values())) <= most:
            return set()
        return {each for each in held if size(held[each]) > most / len(held)}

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
