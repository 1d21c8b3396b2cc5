"""Building a Dockerfile into the store, with buildah.

buildah keeps nothing from one build to the next. It gets each base image from the store, flattened
into one layer. In what it builds, that layer is then replaced by those that it was made from.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from sandbox.boxes.checkpoints.in_box import oci
from sandbox.boxes.images.intake import Intake
from sandbox.boxes.images.names import normalize
from sandbox.boxes.images.store import Image
from sandbox.boxes.linux.local_process import find_program
from sandbox.in_box import SYSTEM_PATH
from schemas.errors import ToolError

_FROM = re.compile(r"^[ \t]*FROM +(?:--\S+ +)*([\w$]\S*)(?: +AS +(\S+))?\s*$", re.M | re.I)
_FLATTEN = f"""\
import json, sys
sys.path[:] = sys.argv[1:]
from {oci.__name__} import write_image
write_image(**(arguments := json.load(sys.stdin)))
print(arguments["config"]["rootfs"]["diff_ids"][0])
"""


@dataclass(frozen=True)
class Builder(Intake):
    """An `Intake` that can also build a Dockerfile."""

    #: The digests of each base's layers, lowest first, by that of its flattened one.
    _flattened: dict[str, list[str]] = field(default_factory=dict, init=False)

    async def build(self, context: Path, file: Path, name: str, options: Sequence[str]) -> str:
        """Build a Dockerfile. Paths are absolute, and `options` and the output are buildah's."""
        name = normalize(name)
        buildah = find_program("buildah", "buildah")
        bases = base_images(await anyio.Path(file).read_text("utf-8-sig", errors="replace"))
        async with self._draft() as draft:
            argv = [buildah, f"--root={draft}/root", f"--runroot={draft}/run", "build"]
            argv += ["--network=host", f"--file={file}", "--tag=oci:layout", *options]
            argv += await run_sync(self._login_options, draft, list(self.settings.registries))
            if "BUILDAH_RUNTIME" not in os.environ and shutil.which("runc", path=SYSTEM_PATH):
                argv.append("--runtime=runc")  # crun refuses a host with both kinds of cgroups
            if self.store.ids.is_privileged:  # so that its mounts end with it
                argv = [find_program("unshare", "util-linux", SYSTEM_PATH), "--mount", *argv]
            with ExitStack() as held:
                for number, base in enumerate(bases):
                    image = await self._open_base(base)
                    held.callback(image.close)
                    await self._flatten(image, archive := draft / f"base-{number}.tar")
                    argv += [f"--build-context={base}=container-image://oci-archive:{archive.name}"]
                if await self._run([*argv, str(context)], draft):
                    raise ToolError(f"{name} could not be built.")
                return await self._add_layout(draft, name)

    async def _open_base(self, name: str) -> Image:
        while not (image := await run_sync(self.store.open, name)):
            await self.pull(name)
        return image

    async def _flatten(self, image: Image, archive: Path) -> None:
        ids, draft, work = self.store.ids, archive.parent, archive.with_suffix("")
        config = json.loads(image.config)
        config.pop("history", None)  # it describes layers that are now one
        arguments = {
            "target": str(archive),
            "work": str(work),
            "layers": [str(layer) for layer in reversed(image.layers)],
            "archives": [],
            "overlay": ids.xattr_prefix,
            "offset": ids.offset,
            "owner": None,
            "config": config,
        }
        await anyio.Path(work).mkdir()
        await anyio.Path(work / "arguments").write_text(json.dumps(arguments))
        with (work / "arguments").open("rb") as stdin, (draft / "output").open("w+b") as output:
            command = [*ids.prefix, sys.executable, "-I", "-S", "-c", _FLATTEN]
            command += [str(Path.cwd() / path) for path in sys.path]
            if await self._run(command, draft, stdin=stdin, output=output):
                raise ToolError(f"A base image could not be read: {self._explain(output)}")
            self._flattened[self._explain(output)] = config["rootfs"].get("diff_ids") or []

    def _read_layout(self, draft: Path) -> tuple[bytes, dict[str, str]]:
        config, layers = super()._read_layout(draft)
        if (lowest := next(iter(layers), "")) not in self._flattened:
            return config, layers
        document = json.loads(config)
        document["rootfs"]["diff_ids"][:1] = self._flattened[lowest]
        document.pop("history", None)
        del layers[lowest]
        return json.dumps(document).encode(), layers


def base_images(dockerfile: str) -> list[str]:
    """The images that a Dockerfile starts from. One named through a variable is left to buildah."""
    bases, stages = [], {"scratch"}
    for base, stage in _FROM.findall(dockerfile):
        if base.lower() not in stages and "$" not in base and base not in bases:
            bases.append(base)
        stages.add(stage.lower())
    return bases
