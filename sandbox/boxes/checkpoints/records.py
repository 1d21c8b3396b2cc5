"""What is stored, and where. Every function here may block.

STORAGE/checkpoints/locks                       see locks.py
STORAGE/checkpoints/TOKEN/OWNER/KIND-KEY.json   the record of a named checkpoint or of a workspace
STORAGE/checkpoints/TOKEN/items/OWNER-N-BYTES/  an item, which holds one of these:
    files/                 a layer, for overlayfs
    archive                a layer, for the portable way
    state, attachments/    the rest of a checkpoint
    top/, scan-1           a workspace's own changes, and a scan of them that may be deleted
    (nothing)              it stands for the size of a workspace

An item lasts while a record names it or a gateway holds its lock. So a record is written last, and
whatever a failure leaves half made is collected. Sizes are in names, so one listing gives a quota.
"""

import glob
import hashlib
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec

from sandbox.boxes.checkpoints.collector import ITEM
from sandbox.boxes.disk.durability import sync
from sandbox.owner import Owner
from schemas.errors import Unavailable

logger = logging.getLogger(__name__)

FORMAT = 1


class Files(msgspec.Struct, frozen=True, kw_only=True):
    """The files that a box starts with."""

    provider: str
    #: The image, as the session named it, and its id where the provider has one.
    image: str | None = None
    image_id: str | None = None
    #: Items, the lowest first.
    layers: tuple[str, ...] = ()
    #: How the names of overlayfs's attributes begin in the layers. Empty if they are archives.
    overlay: str = ""
    #: The paths of each file that a box must link again. See in_box/links.py.
    links: tuple[tuple[bytes, ...], ...] = ()

    def check_overlay(self, ours: str) -> None:
        """Raise Unavailable if the layers are for a gateway with other rights."""
        if self.overlay not in ("", ours):
            was = "as" if self.overlay.startswith("trusted") else "without the rights of"
            raise Unavailable(
                f"These files were saved by a gateway that ran {was} the host's root, on the "
                "bubblewrap provider. They open only on such a gateway."
            )


class Record(msgspec.Struct, frozen=True, kw_only=True):
    kind: ClassVar[str]

    format: int = FORMAT
    #: Seconds since the epoch.
    created: float = 0


class Checkpoint(Record, frozen=True, kw_only=True):
    """A session, as it was at one instant."""

    kind = "checkpoint"

    id: str
    name: str | None
    #: None if its session had not started a box.
    files: Files | None
    #: The item with the session's own data.
    state: str

    @property
    def items(self) -> tuple[str, ...]:
        return (self.state, *(self.files.layers if self.files else ()))

    @property
    def size(self) -> int:
        """Its bytes, with those that it shares with other checkpoints."""
        return sum(map(item_size, self.items))

    @property
    def image(self) -> str | None:
        return self.files.image if self.files else None


class WorkspaceRecord(Record, frozen=True, kw_only=True):
    kind = "workspace"

    name: str
    #: What is below its own changes. None until its first box has started.
    files: Files | None
    #: The item with its own changes, and the one that stands for their size.
    top: str
    size: str | None = None
    #: Its latest holder, unless that one has let go of it in good order.
    holder: str | None = None


R = TypeVar("R", bound=Record)


def list_items(folder: Path) -> list[str]:
    try:
        return list(filter(ITEM.fullmatch, os.listdir(folder)))
    except FileNotFoundError:
        return []


def item_owner(item: str) -> str:
    return item.split("-")[0]


def item_number(item: str) -> int:
    return int(item.split("-")[1], 16)


def item_size(item: str) -> int:
    return int(item.split("-")[2])


def name_key(name: str) -> str:
    """16 hex digits that stand for a name in a path. A named checkpoint's id has them too."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]


def store_path(storage: Path) -> Path:
    return storage.absolute() / "checkpoints"


class OwnerFolder:
    """One owner's part of the store."""

    def __init__(self, storage: Path, owner: Owner) -> None:
        self.token, self.key = Owner(owner.token).key, owner.key
        self.items = store_path(storage) / self.token / "items"
        self._records = self.items.with_name(self.key)

    def item_name(self, number: int, size: int = 0) -> str:
        return f"{self.key}-{number:015x}-{size}"

    def note_image(self, item: str, files: Files | None, description: str) -> None:
        """Keep the image of some files from being removed, for as long as an item lasts."""
        if files and files.image_id:
            path = self.items / item / "image"
            path.write_bytes(msgspec.json.encode([files.image_id, description]))

    def read(self, shape: type[R], key: str) -> R | None:
        """Return a record if there is one. Raises Unavailable if it can't be understood."""
        path = self._path(shape, key)
        try:
            content = path.read_bytes()
            if (found := msgspec.json.decode(content, type=Record).format) > FORMAT:
                raise Unavailable(
                    f"That {shape.kind} has format {found}, from a later release of Towline. "
                    f"This one reads up to format {FORMAT}."
                )
            return msgspec.json.decode(content, type=shape)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise Unavailable(f"The record of that {shape.kind} is damaged: {error}") from None

    def read_all(self, shape: type[R]) -> list[R]:
        records = []
        for path in self._records.glob(f"{shape.kind}-*.json"):
            try:
                records.append(self.read(shape, path.stem.partition("-")[2]))
            except Unavailable as error:
                logger.warning("%s is not listed: %s", path, error)
        return [record for record in records if record]

    def write(self, record: Record, key: str, *, via: str, replace: bool) -> None:
        """Put a record safely on disk, whole. Unless it may `replace`, FileExistsError is raised.

        Args:
            via: An item that holds the draft, so that a draft left by a kill is collected.
        """
        self._records.mkdir(exist_ok=True)
        draft = self.items / via / f"record-{secrets.token_hex(4)}"
        try:
            draft.write_bytes(msgspec.json.encode(record))
            sync(draft, self.items, *self.items.parents[:3])
            (os.replace if replace else os.link)(draft, self._path(type(record), key))
        finally:
            draft.unlink(missing_ok=True)
        sync(self._records)

    def remove(self, shape: type[Record], key: str) -> bool:
        """Delete a record, and say whether there was one."""
        try:
            self._path(shape, key).unlink()
        except FileNotFoundError:
            return False
        sync(self._records)
        return True

    def _path(self, shape: type[Record], key: str) -> Path:
        return self._records / f"{shape.kind}-{key}.json"


def images_in_use(storage: Path) -> dict[str, str]:
    """The ids of the images that checkpoints and workspaces rest on, each with one of those."""
    found, store = {}, store_path(storage)
    # Unlike `Path.glob`, this passes over an item that is collected meanwhile.
    for path in map(store.joinpath, glob.glob("*/items/*-*-*/image", root_dir=store)):
        with suppress(FileNotFoundError, msgspec.DecodeError):  # it is just being made, or going
            image, description = msgspec.json.decode(path.read_bytes(), type=tuple[str, str])
            found[image] = description
    return found
