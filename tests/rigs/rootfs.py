"""A small Debian root filesystem, built once for each machine and kept in the user's cache."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

from tests.rigs import needs

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "towline-tests"
RECIPE = [
    "--variant=essential",
    "--include=python3,curl,procps",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--format=tar",
    "bookworm",
]


def cached(name, recipe, build):
    """The file that `build(path)` writes. It is built again only when `recipe` changes."""
    path = CACHE / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}-{name}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the first test process builds; the others wait
        if not path.exists():
            partial = Path(f"{path}.partial")
            partial.unlink(missing_ok=True)
            build(partial)
            partial.rename(path)
    return path


def run(*command):
    """Run a command to its end and return its output, which a failure shows."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def tarball(*packages):
    """The path of an uncompressed tar of Debian with bash, python3, curl, procps and `packages`."""
    recipe = [f"--include={','.join(packages)}", *RECIPE] if packages else RECIPE

    def build(path):
        needs.root("build a root filesystem")
        run(needs.program("mmdebstrap", "mmdebstrap"), *recipe, path)

    return cached("rootfs.tar", recipe, build)
