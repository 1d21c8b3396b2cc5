"""The image store on disk. Gateways and commands share it. Every call here blocks.

STORAGE/images/format.json             the format's number, and the ids that own the layers' files
STORAGE/images/names/HASH.json         a `Name`; its date is that of the image's last use
STORAGE/images/configs/DIGEST.json     an image's OCI configuration; locked while a box uses it
STORAGE/images/layers/DIGEST/files/    a layer, unpacked for overlayfs, by the digest of its tar
STORAGE/images/layers/DIGEST/layer.json
STORAGE/images/drafts/                 what is being made or deleted

Things appear and go by renaming, and a name is written last. So whatever has a name is whole.
"""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from sandbox.boxes.disk.durability import sync
from sandbox.boxes.images.names import IMAGE_ID, normalize
from sandbox.boxes.layers.ids import IdRange
from sandbox.boxes.supervisor.scratch import (
    make_scratch,
    new_scratch_path,
    remove_tree,
    sweep_scratch,
)
from schemas.errors import InvalidParams, ToolError, Unavailable

FORMAT = 1
_OCI_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}
#: This host's, as an image's configuration spells it.
ARCHITECTURE = _OCI_ARCHITECTURES.get(os.uname().machine, os.uname().machine)

T = TypeVar("T")
Digest = Annotated[str, Meta(pattern=rf"^{IMAGE_ID.pattern}\Z")]
_Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]


class _Format(Struct):
    format: int
    #: How the layers are written, which depends on who runs the gateway. A later format may differ.
    layout: str = ""


class Name(Struct):
    name: str
    id: Digest
    #: Whether a session pulled it, so that it may go to make room.
    is_cached: bool = False
    #: If so, the key of that session's owner, whose share of the room it takes.
    owner: str = ""


class Layer(Struct):
    #: The bytes that it takes on disk, about.
    size: int
    #: The digest of the download that it was unpacked from.
    blob: Digest | None = None


class Defaults(Struct, rename={"env": "Env", "user": "User", "cwd": "WorkingDir"}):
    """What the Dockerfile's ENV, USER and WORKDIR said."""

    env: list[_Text] | None = None
    user: _Text | None = None
    cwd: _Text | None = None


class _RootFilesystem(Struct):
    diff_ids: list[Digest] | None = None


class Configuration(Struct):
    """The parts of an OCI image's configuration that matter here."""

    rootfs: _RootFilesystem
    config: Defaults | None = None

    @property
    def layers(self) -> list[str]:
        """The digests of its layers, lowest first."""
        return self.rootfs.diff_ids or []


@dataclass(frozen=True)
class Image:
    """An image in the store, which stays there until this is closed."""

    id: str
    #: Its OCI configuration, as JSON.
    config: bytes
    defaults: Defaults
    #: The directories of its layers, topmost first.
    layers: list[Path]
    lock: int

    def close(self) -> None:
        os.close(self.lock)


class ImageStore:
    """The store in one storage folder. It is made when the first image is added.

    Args:
        needed: Tells which images other stored things are built on: by id, what needs each.
    """

    def __init__(
        self, storage: Path, ids: IdRange, needed: Callable[[], Mapping[str, str]] = dict
    ) -> None:
        self.folder = storage.absolute() / "images"
        self.ids = ids
        self._needed = needed
        uid, gid = ids.host_ids
        self._layout = f"{ids.count} ids with 1 as {uid}:{gid}, {ids.xattr_prefix}*"

    def open(self, name: str) -> Image | None:
        """Return the image of this name or id, if there is one."""
        try:
            self._check_format()
            if not IMAGE_ID.fullmatch(name):
                path = self._name_path(normalize(name))
                name = _read(path, Name).id
                os.utime(path)
            return self._open_config(name)
        except FileNotFoundError:
            return None

    def names(self) -> list[Name]:
        """All the names, starting with the one that was used longest ago."""
        found = []
        with suppress(FileNotFoundError):
            self._check_format(layout=False)
        for path in self.folder.glob("names/*.json"):
            with suppress(FileNotFoundError):
                found.append((path.stat().st_mtime_ns, _read(path, Name)))
        return [name for _, name in sorted(found, key=lambda entry: entry[0])]

    def layers(self) -> dict[str, Layer]:
        """All the layers, by digest."""
        found = {}
        for path in self.folder.glob("layers/*/layer.json"):
            with suppress(FileNotFoundError):
                found[f"sha256:{path.parent.name}"] = _read(path, Layer)
        return found

    def layers_of(self, image_id: str) -> set[str]:
        with suppress(FileNotFoundError):
            return set(_read(self._config_path(image_id), Configuration).layers)
        return set()

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Yield a directory that is deleted afterwards, or by a later draft if we are killed."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # layers hold set-uid programs
        for part in "names", "configs", "layers", "drafts":
            (self.folder / part).mkdir(exist_ok=True)
        sweep_scratch(str(self.folder / "drafts"), self.ids.prefix)
        path = new_scratch_path(str(self.folder / "drafts"))
        lock = make_scratch(path)
        try:
            yield Path(path)
        finally:
            remove_tree(path, self.ids.prefix)
            os.close(lock)

    def begin(self, config: bytes, draft: Path) -> Image:
        """Start to add an image. Until it is closed, the layers that it lists are kept."""
        image_id = f"sha256:{hashlib.sha256(config).hexdigest()}"
        with self._locked():
            with suppress(FileNotFoundError):
                self._check_format(layout=bool(self.layers()))
            marker = msgspec.json.encode(_Format(FORMAT, self._layout))
            _write(self.folder / "format.json", marker, draft)
            if not self._config_path(image_id).exists():
                _write(self._config_path(image_id), config, draft)
            return self._open_config(image_id)

    def finish(self, name: Name, new_layers: Mapping[str, Path], draft: Path) -> None:
        """Move in the layers that an image lacked, which are safe on disk, and give it its name."""
        with self._locked():
            for digest, directory in new_layers.items():
                if not self._layer_path(digest).exists():
                    directory.rename(self._layer_path(digest))
            sync(self.folder / "layers")
            _write(self._name_path(name.name), msgspec.json.encode(name), draft)

    def remove(self, name: str) -> None:
        """Remove a name, and the image if that was its last. Raises ToolError if it is in use."""
        path, names = self._name_path(name := normalize(name)), self.names()
        if name not in [each.name for each in names]:
            raise InvalidParams(f"There is no image named {name}.")
        with self._locked(), ExitStack() as held, suppress(FileNotFoundError):
            image_id = _read(path, Name).id
            if [each.id for each in self.names()].count(image_id) == 1:
                is_free = self._take_unused(image_id, held)
                if user := self._needed().get(image_id) if is_free else "a running box":
                    raise ToolError(f"{name} is in use by {user}.")
                self._config_path(image_id).unlink()
            path.unlink()
        self.collect()

    def collect(self) -> None:
        """Delete the images that have no name and no use, and the layers of no image."""
        with self.draft() as trash, self._locked(), ExitStack() as held:
            kept = {f"sha256:{path.stem}" for path in self.folder.glob("configs/*.json")}
            unnamed = kept - {name.id for name in self.names()}
            unused = {image_id for image_id in unnamed if self._take_unused(image_id, held)}
            # Asked last: a box may save a checkpoint up to the moment when it lets go.
            for image_id in unused and unused - self._needed().keys():
                self._config_path(image_id).unlink()
                kept.remove(image_id)
            for digest in self.layers().keys() - set().union(*map(self.layers_of, kept)):
                self._layer_path(digest).rename(trash / digest)

    def _open_config(self, image_id: str) -> Image:
        with ExitStack() as undo:
            lock = os.open(self._config_path(image_id), os.O_RDONLY)
            undo.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_SH)
            config = self._config_path(image_id).read_bytes()  # it may have gone as we waited
            parsed = msgspec.json.decode(config, type=Configuration)
            undo.pop_all()
        layers = [self._layer_path(digest) / "files" for digest in reversed(parsed.layers)]
        return Image(image_id, config, parsed.config or Defaults(), layers, lock)

    def _take_unused(self, image_id: str, held: ExitStack) -> bool:
        """Keep boxes from an image for as long as `held` lasts, unless one is using it."""
        try:
            file = held.enter_context(self._config_path(image_id).open("rb"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _check_format(self, *, layout: bool = True) -> None:
        found = _read(self.folder / "format.json", _Format)
        if found.format > FORMAT:
            raise Unavailable(f"The images in {self.folder} were stored by a later Towline.")
        if layout and found.layout != self._layout:
            raise Unavailable(
                f"The images in {self.folder} were stored for other ids or rights ({found.layout}) "
                f"than the gateway has now ({self._layout}). Give it those again, or remove the "
                "images and add them anew."
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _name_path(self, name: str) -> Path:
        return self.folder / "names" / f"{hashlib.sha256(name.encode()).hexdigest()}.json"

    def _config_path(self, image_id: str) -> Path:
        return self.folder / "configs" / f"{image_id.removeprefix('sha256:')}.json"

    def _layer_path(self, digest: str) -> Path:
        return self.folder / "layers" / digest.removeprefix("sha256:")


def _read(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except msgspec.DecodeError as error:
        raise Unavailable(f"{path} is damaged: {error}") from None


def _write(path: Path, content: bytes, draft: Path) -> None:
    (new := draft / "new.json").write_bytes(content)
    sync(new)
    new.rename(path)
    sync(path.parent)
