"""Hosts with and without cgroups, root, memory and disk."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from sandbox.boxes.linux.cgroup_mounts import parse_cgroups
from tests.harness import ROOT, wait_for
from tests.rigs import needs

ORDINARY_USER = 54321


def with_cgroups(command):
    """Where systemd rules cgroup v2, run a command in a cgroup that is its own to divide."""
    return [*_delegation(), *command]


@cache
def _delegation():
    if not (shutil.which("systemd-run") and Path("/sys/fs/cgroup/cgroup.controllers").exists()):
        return []
    manager = "--user" if os.geteuid() else "--system"
    prefix = ["systemd-run", manager, "--quiet", "--scope", "-p", "Delegate=yes"]
    return [] if subprocess.run([*prefix, "true"], capture_output=True).returncode else prefix


def without_cgroups(command):
    """Run a command in a mount namespace of its own, in which the cgroups are covered up."""
    script = 'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", *command]


def as_ordinary_user(directory, *, subordinate_ids=False):
    """A command that runs the gateway as another user, who is shown our code and our Python."""
    needs.root("run the gateway as another user")
    os.chown(directory, ORDINARY_USER, ORDINARY_USER)
    shown = {"code": ROOT, "python": sys.base_prefix, "packages": sysconfig.get_path("purelib")}
    binds = [word for name, path in shown.items() for word in ("--bind", path, f"/mnt/{name}")]
    python = Path(sys.executable).resolve().relative_to(Path(sys.base_prefix).resolve())
    wrapper = [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--tmpfs",
        "/mnt",
        *binds,
        "--die-with-parent",
        "--",
    ]
    return [
        *(_with_subordinate_ids(shown) if subordinate_ids else wrapper),
        *("setpriv", f"--reuid={ORDINARY_USER}", f"--regid={ORDINARY_USER}", "--clear-groups"),
        *("env", "PYTHONPATH=/mnt/code:/mnt/packages"),
        *("LD_LIBRARY_PATH=/mnt/python/lib", f"HOME={directory}"),
        *(f"/mnt/python/{python}", "-m", "gateway"),
    ]


def _with_subordinate_ids(shown):
    """A wrapper in which the user has a name and a range. Under bwrap, newuidmap has no rights."""
    needs.program("newuidmap", "uidmap")
    ranges = "ordinary:3000000:65536"
    user = f"ordinary:x:{ORDINARY_USER}:{ORDINARY_USER}::/:/bin/sh"
    steps = ["mount -t tmpfs -o mode=755 none /mnt"]
    steps += [f"mkdir /mnt/{name}; mount --bind {path} /mnt/{name}" for name, path in shown.items()]
    for name, line in {"subuid": ranges, "subgid": ranges, "passwd": user}.items():
        steps += [f"(cat /etc/{name}; echo {line}) > /mnt/{name}"]
        steps += [f"mount --bind /mnt/{name} /etc/{name}"]
    return ["unshare", "--mount", "sh", "-ec", "; ".join([*steps, 'exec "$@"']), "sh"]


def stop_wrapped(gateway):
    """Stop a gateway whose wrapper neither passes signals on nor may signal another user."""
    psutil.Process(gateway.process.pid).children()[0].terminate()
    gateway.process.wait(60)


@contextmanager
def small_memory(command, megabytes):
    """Yield a command that runs in a memory cgroup of this size, as in a container."""
    needs.root("make a cgroup")
    if _delegation():
        yield [*_delegation(), "-p", f"MemoryMax={megabytes}M", "-p", "MemorySwapMax=0", *command]
        return
    own = [c for c in cgroups_of("self") if c.version == 1 and "memory" in c.controllers]
    if not own:
        needs.lacking("this host lets the tests make no memory cgroup")
    cgroup = Path(tempfile.mkdtemp(prefix="test-", dir=own[0].directory))
    try:
        (cgroup / "memory.limit_in_bytes").write_text(f"{megabytes}M")
        yield ["sh", "-c", 'echo 0 > "$0" && exec "$@"', cgroup / "tasks", *command]
    finally:
        wait_for(lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()


def small_disk(command, directory, megabytes):
    """Run a command in a mount namespace in which a directory is a filesystem of this size.

    The directory has a folder `shared`, which anyone may write to.
    """
    needs.root("mount a filesystem")
    directory.mkdir(parents=True)
    image = directory.with_suffix(".img")
    mkfs = [needs.program("mkfs.ext4", "e2fsprogs"), "-q", "-m0", "-O^has_journal", "-i4096"]
    subprocess.run([*mkfs, "-I128", image, f"{megabytes}M"], check=True, capture_output=True)
    script = 'mount -o loop "$0.img" "$0" && rm "$0.img" && mkdir -m 777 "$0/shared" && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, directory, *command]


def until_fewer(jobs):
    """A command that fails once the shell has fewer jobs running than this."""
    return f"while (($(jobs -r | wc -l) >= {jobs})); do sleep 0.05; done; false"


def require_cgroups(gateway):
    with gateway.connect() as client:
        if client.sh("ulimit -d") != "unlimited\n":
            needs.lacking("this host lets the tests make no cgroups")


def cgroups_of(pid):
    memberships = Path(f"/proc/{pid}/cgroup").read_text()
    return parse_cgroups(memberships, Path("/proc/self/mountinfo").read_text())


def cgroups_of_boxes(gateway):
    directories = set()
    for process in gateway.descendants():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            directories |= {own.directory for own in cgroups_of(process.pid)}
    return {directory for directory in directories if "/box-" in str(directory)}
