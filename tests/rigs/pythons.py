"""Other Pythons, from conda-forge, and virtual environments. Each is made once for a machine."""

import shutil
import sys

from tests.rigs import needs, rootfs

#: The oldest that a box may have, the oldest for the client, and the newest for a gateway.
OLDEST_IN_BOX, OLDEST_CLIENT, NEWEST = "3.8", "3.10", "3.15"


def install(version):
    """Return the folder of a Python, outside the repository. It has `bin/python3`."""

    def build(link):
        micromamba = shutil.which("micromamba") or needs.lacking(
            f"micromamba is missing: it fetches Python {version} from conda-forge"
        )
        prefix = link.with_suffix(".env")  # an environment holds its own path, so it can't move
        shutil.rmtree(prefix, ignore_errors=True)
        rootfs.run(
            *(micromamba, "create", "--yes", "--quiet", "--prefix", prefix),
            *("--root-prefix", rootfs.CACHE / "micromamba"),
            *("--override-channels", "--channel", "conda-forge", f"python={version}"),
        )
        link.symlink_to(prefix)

    return rootfs.cached(f"python{version}", version, build).resolve()


def environment(*packages, python=sys.executable, compiled=True):
    """Return the `bin` folder of a virtual environment with these packages."""
    folder = rootfs.CACHE / f"peer-{packages[0].partition('==')[0]}"

    def build(stamp):
        rootfs.run(python, "-m", "venv", "--clear", folder)
        rootfs.run(folder / "bin/pip", "install", "uv")  # pip takes many minutes over some of them
        options = ["--compile-bytecode"] if compiled else []
        rootfs.run(folder / "bin/uv", "pip", "install", *options, "-p", folder, *packages)
        stamp.touch()

    rootfs.cached("peer-installed", packages, build)
    return folder / "bin"
