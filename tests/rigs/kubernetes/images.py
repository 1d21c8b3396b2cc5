"""Images made from the cached root filesystem, since no registry is in reach."""

import hashlib
import io
import json
import platform
import tarfile

from tests.rigs import rootfs

#: Its entry point sleeps, so it also serves as the node's pause image.
IMAGE = "localhost/box:test"
TASK_IMAGE = "localhost/task:test"
IMAGE_WITHOUT_PYTHON = "localhost/no-python:test"

_CONFIG = {"Entrypoint": ["sleep", "infinity"], "Env": ["PATH=/usr/sbin:/usr/bin"]}
_ADDITIONS = {
    IMAGE: {},
    TASK_IMAGE: {"workspace/task.txt": b"solve it\n", "home/agent/.settings": b"kept\n"},
    IMAGE_WITHOUT_PYTHON: {"usr/bin/.wh.python3": b""},  # a whiteout
}


def archive():
    """The path of an archive of all the images, as `docker save` writes it."""
    base = rootfs.tarball()

    def build(path):
        files, manifest = {"base.tar": base.read_bytes()}, []
        for number, (name, additions) in enumerate(_ADDITIONS.items()):
            files[f"{number}.tar"] = _tar(additions)
            layers = ["base.tar", f"{number}.tar"]
            digests = [f"sha256:{hashlib.sha256(files[layer]).hexdigest()}" for layer in layers]
            config = {
                "os": "linux",
                "architecture": "arm64" if platform.machine() == "aarch64" else "amd64",
                "config": _CONFIG,
                "rootfs": {"type": "layers", "diff_ids": digests},
            }
            files[f"{number}.json"] = json.dumps(config).encode()
            manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": layers})
        path.write_bytes(_tar(files | {"manifest.json": json.dumps(manifest).encode()}))

    return rootfs.cached("kubernetes-images.tar", (base.name, _CONFIG, _ADDITIONS), build)


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
