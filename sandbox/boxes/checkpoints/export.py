"""Exporting a named checkpoint as an OCI image, whether or not a gateway runs."""

import json
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import anyio

from sandbox.boxes.checkpoints.in_box import oci
from sandbox.boxes.checkpoints.store import Store
from sandbox.boxes.images.store import ARCHITECTURE, ImageStore
from sandbox.boxes.providers.base import Place
from sandbox.boxes.providers.bubblewrap import BubblewrapProvider
from sandbox.concurrency.background import open_background
from sandbox.config import ConfigFile
from sandbox.owner import Owner
from schemas.errors import ToolError, Unavailable

#: Whom a box with no image sees as the owner of all its files.
_AGENT = 1000


async def export(file: ConfigFile, owner: Owner, reference: str, target: Path) -> None:
    """Write an OCI archive. `target` is replaced only by a whole one."""
    provider = BubblewrapProvider("bubblewrap", file)  # for its rights over files, and its images
    images = await anyio.to_thread.run_sync(provider.open_image_store)

    async def get_provider() -> BubblewrapProvider:
        return provider

    store, failure = Store(file.config.storage, get_provider), None
    try:
        async with open_background() as background:
            store.start(background)
            try:
                await _export(store, images, owner, reference, target)
            except (ToolError, OSError) as error:
                failure = error  # raised outside, where no exception group wraps it
    finally:
        await store.aclose()
        images.ids.close()
    if failure:
        raise failure


async def _export(
    store: Store, images: ImageStore, owner: Owner, reference: str, target: Path
) -> None:
    holder, folder = store.holder(owner), await store.folder(owner)
    draft = await anyio.Path(target.parent, f".{target.name}.partial").absolute()
    async with AsyncExitStack() as held:
        files = (await holder.find(reference)).files
        if files is None:
            raise ToolError("That checkpoint has no files, as its session had not started a box.")
        files.check_overlay(images.ids.xattr_prefix)
        config: dict[str, Any] = {
            "os": "linux",
            "architecture": ARCHITECTURE,
            "config": {"WorkingDir": Place.workspace},
        }
        layers = []
        if name := files.image:
            # An engine that keeps its images in containerd has ids of another kind.
            image = await anyio.to_thread.run_sync(images.open, files.image_id or name)
            if not (image := image or await anyio.to_thread.run_sync(images.open, name)):
                raise Unavailable(
                    f"That checkpoint holds changes to the image {name}. Add that to the store "
                    "first, with `towline image pull` or `towline image import`."
                )
            held.callback(image.close)
            layers, config = image.layers[::-1], json.loads(image.config)
            config.pop("history", None)  # it describes layers that are now one
        items = [folder.items / layer for layer in files.layers]
        layers += [item / "files" for item in items if files.overlay]
        held.push_async_callback(draft.unlink, missing_ok=True)
        await store.call(
            oci.write_image,
            str(draft),
            str(await holder.staging()),
            layers=list(map(str, layers)),
            archives=[str(item / "archive") for item in items if not files.overlay],
            overlay=images.ids.xattr_prefix,
            offset=images.ids.offset,
            owner=None if name else _AGENT,
            config=config,
        )
        await draft.replace(target)
