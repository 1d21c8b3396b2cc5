"""One stage of a build, and the instructions that change it."""

import asyncio
import io
import posixpath
import tarfile
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...session import Session
from .. import box
from .context import Context
from .syntax import BuildFailed, Instruction, expand, substitute

_OUTPUT_SHOWN = 4000
_SCRIPT_PATH = "/dev/shm/dockerfile-step"
#: Each folder that is new on the way to $1 gets the owner $2.
_MAKE_FOLDER = """
make_folder() {
    [ -d "$1/" ] && return
    make_folder "${1%/*}" "$2" && mkdir -- "$1" && { [ -z "$2" ] || chown "$2" -- "$1"; }
}
make_folder "$1" "$2"
"""


@dataclass
class Stage:
    """A box that is being built, and what the instructions so far have set."""

    session: Session
    cwd: str = "/"
    user: str | None = None
    #: The base image's USER, which holds until the Dockerfile has its own.
    image_user: str = ""
    shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])
    #: The variables of the base image, of ARG and of ENV.
    inherited: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)

    @property
    def variables(self) -> dict[str, str]:
        return self.inherited | self.arguments | self.env

    def expand(self, word: str) -> str:
        return expand(word, self.variables)

    def path(self, word: str) -> str:
        return posixpath.normpath(posixpath.join(self.cwd, self.expand(word)))

    async def enter(self, word: str) -> None:
        """Go to a folder. If it is new, it is the present user's."""
        self.cwd, owner = self.path(word), _owner(self.user or self.image_user)
        await box.script(self.session, _MAKE_FOLDER, self.cwd, owner, user="root")


def assigned(step: Instruction, stage: Stage) -> dict[str, str]:
    """What an ENV sets: `NAME=value ...`, or `NAME all the rest`."""
    is_single = "=" not in step.words[0]
    pairs = [step.text.split(None, 1)] if is_single else [w.split("=", 1) for w in step.words]
    if any(len(pair) != 2 for pair in pairs):
        raise BuildFailed(f"{step} must look like ENV NAME=value.")
    return {stage.expand(name): stage.expand(value) for name, value in pairs}


async def run(step: Instruction, stage: Stage) -> None:
    if whole := step.heredocs.get(step.text):
        argv = [*stage.shell, whole.content]
        if whole.content.startswith("#!"):
            script = whole.content.encode()
            await box.write_file(stage.session, _SCRIPT_PATH, script, user="root", mode=0o755)
            argv = [_SCRIPT_PATH]
    else:
        heredocs = "".join(f"\n{each.content}{each.name}" for each in step.heredocs.values())
        argv = step.array or [*stage.shell, step.text + heredocs]
    env = stage.arguments | stage.env
    done = await stage.session.exec(argv, cwd=stage.cwd, env=env, user=stage.user)
    if done.exit_code:
        output = box.text(done.stdout[-_OUTPUT_SHOWN:] + done.stderr[-_OUTPUT_SHOWN:])
        limit = f" at the box's {done.limit} limit" if done.limit else ""
        raise BuildFailed(f"{step} failed{limit}, with exit code {done.exit_code}:\n{output}")


class Copy:
    """One COPY or ADD. Of a folder, it is the contents that go to the target."""

    def __init__(self, step: Instruction, stage: Stage) -> None:
        self._step, self._stage = step, stage
        *self._sources, target = step.words
        self._target = stage.path(target)
        self._is_into = posixpath.basename(stage.expand(target)) in ("", ".")
        self._owner = _owner(stage.expand(step.flags.get("chown", "")))
        mode = stage.expand(step.flags.get("chmod", ""))
        if mode.strip("01234567"):
            raise box.Unsupported(f"{step}: --chmod must be an octal number.")
        self._mode = int(mode, 8) if mode else None

    async def from_context(self, context: Context) -> None:
        paths: list[Path] = []
        for word in self._sources:
            if not (heredoc := self._step.heredocs.get(word)):
                paths += await asyncio.to_thread(context.find, self._stage.expand(word))
                continue
            content = heredoc.content
            if not heredoc.is_quoted:
                content = substitute(content, self._stage.variables, escapable="$\\")
            await self._add_file(heredoc.name, content.encode(), 0o644)
        self._is_into |= len(paths) > 1
        for path in paths:
            if await asyncio.to_thread(path.is_dir):
                await self._add_tar(await asyncio.to_thread(context.pack, path), keep_owners=False)
                continue
            data = await asyncio.to_thread(path.read_bytes)
            if self._step.name == "ADD" and await asyncio.to_thread(_is_archive, data):
                await self._add_tar(data, keep_owners=True)
            else:
                await self._add_file(path.name, data, (await asyncio.to_thread(path.stat)).st_mode)

    async def from_box(self, source: Session) -> None:
        self._is_into |= len(self._sources) > 1
        for path in (posixpath.join("/", self._stage.expand(word)) for word in self._sources):
            if set(path) & set("*?["):
                raise box.Unsupported(f"{self._step}: with --from, a source can't have wildcards.")
            if await is_folder(source, path):
                await self._add_tar(await box.pack(source, path), keep_owners=True)
                continue
            # The file tools need no program, and an image that only carries files has none.
            with tempfile.TemporaryDirectory() as folder:
                mode = (await source.download(path, copy := Path(folder, "file")))["mode"]
                data = await asyncio.to_thread(copy.read_bytes)
            await self._add_file(posixpath.basename(path), data, mode)

    async def _add_file(self, name: str, data: bytes, mode: int) -> None:
        folder = self._target
        if not self._is_into and not await is_folder(self._stage.session, folder):
            folder, name = posixpath.split(folder)
        member = tarfile.TarInfo(name)
        member.size, member.mode, member.mtime = len(data), mode & 0o7777, int(time.time())
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
            tar.addfile(member, io.BytesIO(data))
        await self._add_tar(buffer.getvalue(), keep_owners=False, folder=folder)

    async def _add_tar(self, archive: bytes, *, keep_owners: bool, folder: str = "") -> None:
        session, folder = self._stage.session, folder or self._target
        archive, names = await asyncio.to_thread(_repack, archive, self._mode)
        await box.script(session, _MAKE_FOLDER, folder, self._owner, user="root")
        if names:
            await box.unpack(session, archive, folder, keep_owners=keep_owners)
        if names and self._owner:
            listed = "".join(f"./{name}\0" for name in names).encode(errors="surrogateescape")
            chown = 'cd "$1" && xargs -0 chown -h "$2"'
            await box.script(session, chown, folder, self._owner, user="root", stdin=listed)


def _repack(archive: bytes, mode: int | None) -> tuple[bytes, list[str]]:
    """Return a plain tar and its names. The top is left out, so that the target keeps its mode."""
    with (
        tarfile.open(fileobj=io.BytesIO(archive)) as source,
        tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar,
    ):
        for member in source:
            if posixpath.normpath(member.name) != ".":
                member.mode = member.mode if mode is None else mode
                tar.addfile(member, source.extractfile(member) if member.isfile() else None)
        names = tar.getnames()
    return buffer.getvalue(), names


def _is_archive(data: bytes) -> bool:
    with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return tar.next() is not None  # a file of zeros would pass for an empty one
    return False


async def is_folder(session: Session, path: str) -> bool:
    command = ["bash", "-c", 'test -d "$1"', "bash", path]  # every box has a bash
    return not (await session.exec(command, user="0")).exit_code  # and some have no /etc/passwd


def _owner(user: str) -> str:
    """A user as `chown` takes it. With no group it gets its own."""
    if not user or ":" in user:
        return user
    return f"{user}:{user}" if user.isdecimal() else f"{user}:"
