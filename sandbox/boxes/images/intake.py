"""Adding an image to the store: from a registry or an archive.

skopeo brings it as an OCI layout, in a draft. Then its new layers are unpacked there,
checked against their digests and moved into the store.
"""

import base64
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL
from typing import IO

import anyio
import msgspec
from anyio.to_thread import run_sync
from msgspec import Struct

from sandbox.boxes.disk.enforcement import HostDisk
from sandbox.boxes.disk.in_box.usage import sample
from sandbox.boxes.images.names import normalize, split_name
from sandbox.boxes.images.settings import ImageSettings, Registry
from sandbox.boxes.images.store import ARCHITECTURE, Configuration, Digest, ImageStore, Layer, Name
from sandbox.boxes.layers.launcher import MAX_LAYERS
from sandbox.boxes.linux.local_process import find_program
from sandbox.in_box import SYSTEM_PATH
from schemas.config import MIB
from schemas.errors import InvalidParams, OverLimit, TimedOut, Unavailable

_UNPACK = (sys.executable, "-I", "-S", str(Path(__file__).with_name("unpack.py")))
#: Seconds between looks at the disk, between reports, and without a new byte.
_CHECK_INTERVAL, _REPORT_INTERVAL, _STALL_TIMEOUT = 0.05, 2, 300
#: As in Docker, a registry on this host needs no TLS.
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")


class _Blob(Struct):
    digest: Digest


class _Index(Struct):
    manifests: tuple[_Blob]


class _Manifest(Struct):
    config: _Blob
    layers: list[_Blob] | None = None


@dataclass(frozen=True)
class Intake:
    """Adds images. Each method returns the image's id, and leaves nothing if it is cut short.

    Args:
        max_bytes: The most that an image may take, as it is downloaded or once it is unpacked.
        report: Is told how the work is going.
    """

    store: ImageStore
    settings: ImageSettings
    reserve_mb: int
    max_bytes: int
    report: Callable[[str], Awaitable[None]]

    async def pull(self, name: str, *, owner: str | None = None) -> str:
        """Fetch an image: for the operator, or into the cache for the `owner` of a session."""
        name = normalize(name)
        host, rest = split_name(name)
        is_insecure = self.settings.registries.get(host, Registry()).insecure
        async with self._draft() as draft:
            options = await run_sync(self._login_options, draft, [host])
            if is_insecure or _LOOPBACK.fullmatch(host):
                options.append("--src-tls-verify=false")
            await self._copy(name, f"docker://{host}/{rest}", draft, options)
            return await self._add_layout(draft, name, owner)

    async def import_archive(self, file: Path, name: str) -> str:
        """Add a tar of a root filesystem, a `docker save` or an OCI archive."""
        name = normalize(name)
        async with self._draft() as draft:
            await self.report(f"Unpacking {file}")
            digest, _ = await self._unpack(file, draft / "archive", self.max_bytes, None)
            if source := await run_sync(_archive_source, file, draft):
                await self._copy(name, source, draft, [])
                return await self._add_layout(draft, name)
            config = {
                "architecture": ARCHITECTURE,
                "os": "linux",
                "rootfs": {"type": "layers", "diff_ids": [digest]},
            }
            with closing(
                await run_sync(self.store.begin, msgspec.json.encode(config), draft)
            ) as new:
                return await self._finish(Name(name, new.id), {digest: draft / "archive"}, draft)

    @asynccontextmanager
    async def _draft(self) -> AsyncIterator[Path]:
        if self.store.ids.problem:
            raise Unavailable(self.store.ids.problem)
        cleanup = ExitStack()
        cleanup.callback(self.store.collect)
        try:
            try:
                yield await run_sync(cleanup.enter_context, self.store.draft())
            finally:
                with anyio.CancelScope(shield=True):
                    await run_sync(cleanup.close)
        except OSError as error:
            raise Unavailable(f"The image could not be added: {error}") from None

    def _login_options(self, draft: Path, hosts: list[str]) -> list[str]:
        """Write logins to a file, as any user of the host could read them in a command."""
        logins = {
            host: {"auth": base64.b64encode(f"{login.username}:{login.password}".encode()).decode()}
            for host, login in self.settings.registries.items()
            if host in hosts and login.username
        }
        (draft / "logins.json").write_bytes(msgspec.json.encode({"auths": logins}))
        return [f"--authfile={draft}/logins.json"] if logins else []

    async def _copy(self, name: str, source: str, draft: Path, options: list[str]) -> None:
        """Have skopeo copy an image to the draft's layout. It checks each download's digest."""
        argv = [find_program("skopeo", "skopeo"), f"--tmpdir={draft}", "copy", "--quiet", *options]
        argv += ["--remove-signatures", "--dest-oci-accept-uncompressed-layers"]
        await run_sync(self._mark_known_blobs, draft)
        await self.report(f"Fetching {name}")
        size, grew, reported = 0, anyio.current_time(), anyio.current_time()

        async def check() -> None:
            nonlocal size, grew, reported
            before, size, now = size, await run_sync(_size, draft / "layout"), anyio.current_time()
            grew = now if size != before else grew
            if size > self.max_bytes:
                raise self._over_limit("max_image_mb")
            if now - grew > _STALL_TIMEOUT:
                raise TimedOut(f"Nothing of {name} has come for {_STALL_TIMEOUT} seconds.")
            if now - reported > _REPORT_INTERVAL:
                reported = now
                await self.report(f"Fetching {name}: {size // MIB} MB")

        with (draft / "output").open("w+b") as output:
            if await self._run([*argv, source, "oci:layout"], draft, output=output, check=check):
                raise Unavailable(f"{name} could not be fetched: {self._explain(output)}")

    def _mark_known_blobs(self, draft: Path) -> None:
        """Spare the download of stored layers: skopeo skips a blob whose file exists."""
        _blob_path(draft, "").mkdir(parents=True)
        for layer in self.store.layers().values():
            if layer.blob:
                _blob_path(draft, layer.blob).touch()

    async def _add_layout(self, draft: Path, name: str, owner: str | None = None) -> str:
        config, layers = await run_sync(self._read_layout, draft)
        with closing(await run_sync(self.store.begin, config, draft)) as image:
            known = await run_sync(self.store.layers)
            missing = {digest: blob for digest, blob in layers.items() if digest not in known}
            room, unpacked = self.max_bytes, {}
            for number, (digest, blob) in enumerate(missing.items(), 1):
                await self.report(f"Unpacking {name}: layer {number} of {len(missing)}")
                unpacked[digest] = draft / f"layer-{number}"
                found, size = await self._unpack(
                    _blob_path(draft, blob), unpacked[digest], room, blob
                )
                if found != digest:
                    raise InvalidParams(f"A layer of {name} does not match its digest, {digest}.")
                room -= size
            stored = Name(name, image.id, is_cached=owner is not None, owner=owner or "")
            return await self._finish(stored, unpacked, draft)

    def _read_layout(self, draft: Path) -> tuple[bytes, dict[str, str]]:
        """Return an image's configuration, and its layers' blobs by the digests of their tars."""
        try:
            index = msgspec.json.decode((draft / "layout/index.json").read_bytes(), type=_Index)
            listing = _blob_path(draft, index.manifests[0].digest).read_bytes()
            manifest = msgspec.json.decode(listing, type=_Manifest)
            config = _blob_path(draft, manifest.config.digest).read_bytes()
            digests = msgspec.json.decode(config, type=Configuration).layers
            layers = dict(
                zip(digests, [blob.digest for blob in manifest.layers or []], strict=True)
            )
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InvalidParams(f"This is no image of a container: {error}") from None
        if len(layers) > MAX_LAYERS:
            raise OverLimit(
                f"A box can have {MAX_LAYERS} layers, and this image has {len(layers)}."
            )
        return config, layers

    async def _finish(self, name: Name, layers: dict[str, Path], draft: Path) -> str:
        if layers:
            await anyio.run_process(["sync", "--file-system", draft], env={"PATH": SYSTEM_PATH})
        await run_sync(self.store.finish, name, layers, draft)
        return name.id

    async def _unpack(
        self, tar: Path, directory: Path, room: int, blob: str | None
    ) -> tuple[str, int]:
        """Make a layer's directory. Return the digest of the tar, and the bytes that it takes."""
        ids, draft = self.store.ids, directory.parent
        await anyio.Path(directory).mkdir()
        limits = room, await run_sync(self._least_free)
        argv = [directory / "files", ids.offset, ids.count, ids.xattr_prefix, *limits]
        with tar.open("rb") as content, (draft / "output").open("w+b") as output:
            command = [*ids.prefix, *_UNPACK, *map(str, argv)]
            failed = await self._run(command, draft, stdin=content, output=output)
            answer = self._explain(output)
        if failed and answer in ("max_image_mb", "reserve_mb"):
            raise self._over_limit(answer)
        if failed:
            raise InvalidParams(
                f"{f'The layer {blob}' if blob else tar} can't be unpacked: {answer}"
            )
        digest, size = answer.split()
        await anyio.Path(directory / "layer.json").write_bytes(
            msgspec.json.encode(Layer(int(size), blob))
        )
        return digest, int(size)

    async def _run(
        self,
        argv: list[str],
        draft: Path,
        *,
        stdin: IO[bytes] | int = DEVNULL,
        output: IO[bytes] | None = None,
        check: Callable[[], Awaitable[None]] | None = None,
    ) -> int:
        """Run a program in the draft, while the disk has room and we live. Return its exit code."""
        argv = [find_program("setpriv", "util-linux", SYSTEM_PATH), "--pdeathsig=KILL", *argv]
        least_free = await run_sync(self._least_free)
        env = os.environ | {"TMPDIR": str(draft)}
        process = await anyio.open_process(
            argv, stdin=stdin, stdout=output, stderr=output, cwd=draft, env=env
        )
        try:
            while True:
                with anyio.move_on_after(_CHECK_INTERVAL):
                    return await process.wait()
                if (await run_sync(sample, str(draft))).free < least_free:
                    raise self._over_limit("reserve_mb")
                if check:
                    await check()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            with anyio.CancelScope(shield=True):
                await process.aclose()

    def _least_free(self) -> int:
        """Twice the reserve, as boxes are stopped once that is touched."""
        disk = HostDisk(self.reserve_mb * MIB)
        disk.update(sample(str(self.store.folder)))
        return 2 * disk.reserve

    def _over_limit(self, setting: str) -> OverLimit:
        if setting == "reserve_mb":
            return OverLimit("The image would leave too little of the disk (storage.reserve_mb).")
        if self.max_bytes < self.settings.max_image_mb * MIB:
            setting = "image_cache_mb"
        return OverLimit(
            f"The image is larger than {self.max_bytes // MIB} MB "
            f"(box.providers.bubblewrap.{setting})."
        )

    def _explain(self, output: IO[bytes]) -> str:
        """A program's last line, without the secrets that a registry may have put in it."""
        output.seek(max(output.seek(0, os.SEEK_END) - 16384, 0))
        line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        line = re.sub(r'^time=.*? msg="(.*)"\s*$', r"\1", line).replace('\\"', '"')
        line = re.sub(r'(://[^\s"?]*)\?[^\s"]*', r"\1", line)  # a signed address
        for login in self.settings.registries.values():
            if login.password:
                encoded = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
                line = line.replace(encoded, "***").replace(login.password, "***")
        return line[-1000:]


def _archive_source(file: Path, draft: Path) -> str | None:
    """What skopeo calls an archive that is unpacked in the draft. None for a root filesystem."""
    names = set(os.listdir(draft / "archive/files"))
    if names & {"bin", "etc", "usr"}:
        return None
    if "manifest.json" in names:
        (draft / "saved.tar").symlink_to(file.absolute())  # its own path may hold a colon
        return "docker-archive:saved.tar"
    return "oci:archive/files" if "oci-layout" in names else None


def _blob_path(draft: Path, digest: str) -> Path:
    return draft / "layout/blobs/sha256" / digest.removeprefix("sha256:")


def _size(directory: Path) -> int:
    total = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total
