"""The zygote's first step: it gathers the /dev of all its boxes, and restarts from inside that.

For boxes from images, /dev also holds the host's Python and bash with their libraries, as an image
need have neither. A fork of the zygote then finds its modules and libraries at the same paths in
any box, and never takes the image's. /dev is no part of a box's layers, so none of this is saved.
"""

from __future__ import annotations

import os
import sys

from . import syscalls
from .syscalls import NO_SUID, READ_ONLY

RUNTIME = "/dev/.towline"
_LOADER = [f"{RUNTIME}/ld.so", "--inhibit-cache", "--library-path", f"{RUNTIME}/libraries"]
#: The commands that run the host's programs in a box.
HOST_PROGRAMS = {name: [*_LOADER, f"{RUNTIME}/bin/{name}"] for name in ("python3", "bash")}

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


def main() -> None:
    """The arguments: a directory for it, "images" or "host", and those to restart with.

    A killed zygote may have left part or all of it there, and its boxes may still be using that.
    """
    template, system, *arguments = sys.argv[1:]
    try:
        syscalls.separate_mounts()
        umask = os.umask(0o022)
        make_mount_point(template, is_directory=True)
        _bind(template, template)  # so that a box can take all its mounts away at once
        os.chdir(template)
        for name in "pts", "shm":
            make_mount_point(name, is_directory=True)
        for name, target in _LINKS.items():
            if not os.path.lexists(name):
                os.symlink(target, name)
        for name in _DEVICES:
            _bind(f"/dev/{name}", name)
        if system == "images":
            _gather_programs(os.path.basename(RUNTIME))
            python = HOST_PROGRAMS["python3"]
        else:
            # A box's /proc/1/exe leads to the mount from which the zygote was started.
            syscalls.attach(syscalls.clone_mounts(_python_folder(), READ_ONLY), _python_folder())
            python = [sys.executable]
            os.umask(umask)  # the gateway's, as for a box that bubblewrap starts
        syscalls.attach(syscalls.clone_mounts(".", READ_ONLY | NO_SUID), "/dev")
        os.execve(python[0], [*python, *arguments], {"LANG": "C.UTF-8"})
    except OSError as error:
        sys.exit(str(error))


def uncover_host() -> None:
    """Once restarted, take away the mounts that `main` put over the host's folders."""
    syscalls.unmount("/dev")
    if not sys.executable.startswith(RUNTIME):
        syscalls.unmount(_python_folder())


def make_mount_point(path: str, is_directory: bool) -> None:
    """Make an empty directory or file, and those above it, unless something is there."""
    try:
        if is_directory:
            os.mkdir(path)
        else:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))
    except FileExistsError:
        pass
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path))
        make_mount_point(path, is_directory)


def _python_folder() -> str:
    return os.path.dirname(os.path.realpath(sys.executable))


def _bind(source: str, target: str) -> None:
    make_mount_point(target, os.path.isdir(source))
    syscalls.attach(syscalls.clone_mounts(source), target)


def _gather_programs(directory: str) -> None:
    """Put the host's Python and bash in a directory, with all that they need."""
    import glob
    import shutil
    import subprocess

    bash, library = shutil.which("bash") or "bash", os.path.dirname(os.__file__)
    files = {"bin/python3": sys.executable, "bin/bash": bash}
    _bind(library, f"{directory}/{os.path.relpath(library, sys.base_prefix)}")
    # What `ldd` does, but in one run for all of Python's extension modules.
    extensions = " ".join(glob.glob(f"{library}/lib-dynload/*.so"))
    for program, more in (sys.executable, extensions), (bash, ""):
        env = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": more}
        listing = subprocess.run([program], env=env, stdin=subprocess.DEVNULL, capture_output=True)
        for name, *rest in map(str.split, os.fsdecode(listing.stdout).splitlines()):
            if os.path.basename(name).startswith(("ld-", "ld64.")):
                files["ld.so"] = name if name.startswith("/") else rest[1]
            elif rest[:1] == ["=>"] and os.path.isabs(rest[1]):
                files[f"libraries/{name}"] = rest[1]
    if "ld.so" not in files:
        raise OSError("the host's python3 must be one that is linked to glibc")
    for name, source in files.items():  # copied, as each mount would slow every box's start
        if not os.path.exists(path := f"{directory}/{name}"):
            os.renames(shutil.copy(source, f"{directory}/draft"), path)
