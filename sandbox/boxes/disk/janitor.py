"""A program that deletes the files of ended boxes, and outlives a killed gateway to do so.

Usage: janitor.py FOLDER

Each line on stdin names a box's directory in FOLDER. When stdin ends, the gateway has gone, so
FOLDER itself is deleted. The janitor's stdout ends when all is done.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

#: Seconds to gather more names, so that boxes which end together share one thread.
_GATHER_SECONDS = 0.05
_ATTEMPTS = 20


def main(folder: str) -> None:
    unfinished = b""
    while data := os.read(0, 65536):
        *names, unfinished = (unfinished + data).split(b"\n")
        paths = [os.path.join(folder, os.fsdecode(name)) for name in names]
        # In a thread, so that a box of a million files holds up no later one.
        threading.Thread(target=_remove, args=[paths]).start()
        time.sleep(_GATHER_SECONDS)
    _kill_stragglers(os.path.basename(folder))
    _remove([folder])


def _remove(paths: list[str]) -> None:
    """Delete directories, though parts are read-only or a dying process still writes there."""
    with suppress(OSError, RecursionError):  # most are small and plain, and not worth a process
        for path in paths:
            shutil.rmtree(path)
        return
    for _ in range(_ATTEMPTS):
        if subprocess.run(["rm", "-rf", "--one-file-system", "--", *paths]).returncode == 0:
            return
        time.sleep(_GATHER_SECONDS)
        if os.geteuid() != 0:
            subprocess.run(["chmod", "-R", "u+rwx", "--", *paths])


def _kill_stragglers(folder_name: str) -> None:
    """Kill any bubblewrap whose parent died just after forking it. It would wait for ever."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            program, _, arguments = file.read().partition(b"\0")
            if program.endswith(b"/bwrap") and f"/{folder_name}/".encode() in arguments:
                os.kill(int(pid), signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
