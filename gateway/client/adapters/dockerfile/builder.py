"""Building a Dockerfile, with a session for each stage, and keeping the result.

The gateway sees only ordinary calls, so a build can reach no more than any session of its token.
"""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from ssl import SSLContext
from typing import Any
from weakref import WeakValueDictionary

from ...errors import InvalidParams, Refused, ToolError
from ...session import LocalPath, Session, connect
from .. import box
from .context import Context
from .stage import Copy, Stage, assigned, is_folder, run
from .syntax import BuildFailed, Instruction, expand, parse, read

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_DESCRIBE = 'printf "%s\\0" "$PWD" "$UID:$GROUPS" "$HOSTTYPE"; cat /proc/$$/environ'

#: By a checkpoint's name, so that tasks which want the same build wait for one.
_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
_rebuilt: set[str] = set()


async def build(
    dockerfile: LocalPath,
    context: LocalPath | None = None,
    *,
    force: bool = False,
    url: str | None = None,
    token: str | None = None,
    ssl: SSLContext | None = None,
) -> str:
    """Build a Dockerfile unless that has been done, and return the name of its checkpoint.

    Raises BuildFailed, or Unsupported for what a box can't do.

    Args:
        context: The folder that COPY reads. By default, the Dockerfile's.
        force: Build it anew, once in this process, as for newer packages.
    """
    file = Path(dockerfile)
    inputs, steps, files = await asyncio.to_thread(_read, file, Path(context or file.parent))
    sessions, name = AsyncExitStack(), "dockerfile"

    async def open_session(**options: Any) -> Session:
        options |= {"ssl": ssl, "label": name}
        return await sessions.enter_async_context(connect(url, token, **options))

    builder = _Builder(steps, files, open_session)
    async with sessions:
        inputs += " ".join(await builder.image_ids())
    name += f"-{hashlib.sha256(inputs.encode()).hexdigest()[:32]}"

    async with _locks.setdefault(name, asyncio.Lock()), sessions:
        try:
            built = await open_session(checkpoint=name)
        except Refused as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            built = None
        if built and (name in _rebuilt or not force):
            return name
        stage = await builder.last_stage()
        # A checkpoint keeps its session's options, which is how ENV, WORKDIR and USER are stored.
        async with stage.session.fork(env=stage.env, cwd=stage.cwd, user=stage.user) as result:
            if built:
                with suppress(InvalidParams):  # another process has deleted it
                    await built.call("checkpoint:delete", checkpoint=name)
            with suppress(InvalidParams):  # another process has built the same
                await result.checkpoint(name)
        if force:
            _rebuilt.add(name)
    return name


def _read(dockerfile: Path, folder: Path) -> tuple[str, list[Instruction], Context]:
    """Parse a Dockerfile. The first result stands for its text and the files that it copies."""
    source = read(dockerfile)
    steps, context = parse(source), Context(folder, dockerfile)
    sources = [
        "." if "$" in word else expand(word, {})  # a variable may name any file
        for step in steps
        if step.name in ("COPY", "ADD") and "from" not in step.flags
        for word in step.words[:-1]
        if word not in step.heredocs
    ]
    for step in steps:
        if step.name == "ADD" and ("://" in step.text or "git@" in step.text):
            raise box.Unsupported(f"{step}: ADD takes only local files. Fetch it with RUN.")
    return f"{source}{context.digest(sources)}", steps, context


def _source(step: Instruction) -> str:
    """The image or the stage that an instruction names, if any, as it is written."""
    return step.words[0] if step.name == "FROM" else step.flags.get("from", "")


class _Builder:
    """Builds the stages that the last one needs."""

    def __init__(
        self,
        steps: list[Instruction],
        context: Context,
        open_session: Callable[..., Awaitable[Session]],
    ) -> None:
        self._context, self._open_session = context, open_session
        #: Those that are declared before the first FROM.
        self._arguments: dict[str, str] = {}
        #: Each stage's instructions, starting with its FROM.
        self._plans: list[list[Instruction]] = []
        self._built: dict[int, Stage] = {}
        for step in steps:
            if step.name == "FROM":
                self._plans.append([step])
            elif self._plans:
                self._plans[-1].append(step)
            elif step.name == "ARG":
                self._arguments |= self._declared(step, self._arguments)
            else:
                raise BuildFailed(f"{step} comes before any FROM.")
        if not self._plans:
            raise BuildFailed("The Dockerfile has no FROM.")

    async def image_ids(self) -> list[str]:
        """What the names of the images that the build needs stand for now."""
        needed = {len(self._plans) - 1}
        images: dict[str, str] = {}
        for number, plan in reversed(list(enumerate(self._plans))):
            for step in plan if number in needed else ():
                name = expand(_source(step), self._arguments)
                if (earlier := self._stage_number(name, number)) is not None:
                    needed.add(earlier)
                elif name not in ("", "scratch", *images):
                    images[name] = await self._image_id(name, step)
        return list(images.values())

    async def _image_id(self, name: str, step: Instruction) -> str:
        try:
            async with await self._open_session(image=name) as probe:
                return (await probe.call("session:open", resource="box"))["image_id"] or ""
        except ToolError as error:
            if "$" in _source(step):
                return ""  # its variable may be one that only the build will set
            raise BuildFailed(f"{step} failed: {error}") from None

    async def last_stage(self) -> Stage:
        return await self._build(len(self._plans) - 1)

    async def _build(self, number: int) -> Stage:
        if number not in self._built:
            first, *steps = self._plans[number]
            step = first
            try:
                stage = await self._start(expand(first.words[0], self._arguments), number)
                for step in steps:
                    await self._carry_out(step, stage, number)
            except ConnectionError:
                raise
            except (OSError, ToolError) as error:
                raise BuildFailed(f"{step} failed: {error}") from None
            self._built[number] = stage
        return self._built[number]

    def _stage_number(self, name: str, before: int) -> int | None:
        for number, (first, *_) in enumerate(self._plans[:before]):
            if name.lower() in (str(number), *map(str.lower, first.words[2:])):
                return number
        return None

    async def _earlier_stage(self, name: str, before: int) -> Stage | None:
        number = self._stage_number(name, before)
        return None if number is None else await self._build(number)

    async def _start(self, base: str, number: int) -> Stage:
        if parent := await self._earlier_stage(base, number):
            session = await self._open_session(checkpoint=await parent.session.checkpoint())
            return replace(parent, session=session)
        if base == "scratch":
            raise box.Unsupported("A box can't be built FROM scratch.")
        async with await self._open_session(image=base) as probe:
            described = await probe.exec(_DESCRIBE)
        cwd, user, machine, *entries = box.text(described.stdout).split("\0")
        inherited = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        inherited["PATH"] = inherited["PATH"].removesuffix(f":{inherited['HOME']}/.local/bin")
        architecture = _ARCHITECTURES.get(machine, machine)
        platform = {"OS": "linux", "ARCH": architecture, "PLATFORM": f"linux/{architecture}"}
        for side in "BUILD", "TARGET":
            self._arguments |= {side + key: value for key, value in platform.items()}
        session = await self._open_session(image=base, cwd="/")
        # For an image without a WORKDIR, the gateway makes a folder up. Docker starts at the top.
        cwd = cwd if await is_folder(session, cwd) else "/"
        return Stage(session, cwd, image_user=user, inherited=inherited)

    async def _carry_out(self, step: Instruction, stage: Stage, number: int) -> None:
        match step.name:
            case "ARG":
                stage.arguments = stage.arguments | self._declared(step, stage.variables)
            case "ENV":
                stage.env = stage.env | assigned(step, stage)
            case "USER":
                stage.user = stage.expand(step.text)
            case "SHELL":
                stage.shell = step.words
            case "WORKDIR":
                await stage.enter(step.text)
            case "RUN":
                await run(step, stage)
            case "COPY" if "from" in step.flags:
                name = expand(step.flags["from"], self._arguments | stage.variables)
                earlier = await self._earlier_stage(name, number)
                source = earlier.session if earlier else await self._open_session(image=name)
                await Copy(step, stage).from_box(source)
            case "COPY" | "ADD":
                await Copy(step, stage).from_context(self._context)

    def _declared(self, step: Instruction, variables: dict[str, str]) -> dict[str, str]:
        """What an ARG sets. One with no value takes that from before the first FROM."""
        declared = {}
        for name, sign, value in (word.partition("=") for word in step.words):
            if sign or name in self._arguments:
                declared[name] = expand(value, variables) if sign else self._arguments[name]
        return declared
