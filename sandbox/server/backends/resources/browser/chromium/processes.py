"""The processes of one Chromium: noticing the loss of one, measuring them, and ending them all."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Literal

import anyio
import psutil

Role = Literal["main", "zygote", "network", "GPU"]

# Renderers are left out, as Playwright reports their crashes. So are the other utility processes
# (audio, decoders), which hold nothing of the session's: Chromium starts and stops them at will.
_SWITCHES: dict[str, Role] = {
    "--type=zygote": "zygote",
    "--utility-sub-type=network.mojom.NetworkService": "network",
    "--type=gpu-process": "GPU",
}
#: The name of the threads that speak to the driver, as Linux shortens it.
_PIPE_THREAD = "DevToolsPipeHan\n"


class ProcessTree:
    """The process that Playwright started, which leads a process group, and its descendants."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self.driver = psutil.Process(self._root.ppid())
        #: Their directories in /proc. Found by `scan`.
        self._pipe_threads: set[Path] = set()

    def scan(self) -> dict[int, Role]:
        """Find the processes that should last as long as Chromium does, by id. This blocks."""
        found: dict[int, Role] = {self._root.pid: "main"}
        with suppress(psutil.Error):
            for process in [self._root, *self._root.children(recursive=True)]:
                with suppress(psutil.Error, OSError):
                    # Chromium rewrites its children's arguments as one string.
                    words = " ".join(process.cmdline()).split()
                    for switch in _SWITCHES.keys() & words:
                        found[process.pid] = _SWITCHES[switch]
                    if not any(word.startswith("--type=") for word in words):
                        self._pipe_threads |= _threads_named(process.pid, _PIPE_THREAD)
        return found

    def bytes_sent(self) -> int:
        """How much it has sent the driver. It is 0 where the system doesn't tell."""
        total = 0
        for thread in list(self._pipe_threads):
            with suppress(OSError):
                counters = (thread / "io").read_text().split()
                total += int(counters[counters.index("wchar:") + 1])
        return total

    def download_bytes(self) -> int:
        """The size of the downloads that it is writing to the host's disk. This blocks."""
        with suppress(psutil.Error, OSError):  # a process or a download has just ended
            tree = [self._root, *self._root.children()]  # the root may be a wrapper script
            paths = {file.path for process in tree for file in process.open_files()}
            return sum(os.path.getsize(path) for path in paths if path.endswith(".crdownload"))
        return 0

    def kill(self) -> None:
        """Kill them all at once: Chromium has nothing to save."""
        if self._root.is_running():  # or the id may be another process's by now
            kill_group(self._root.pid)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _threads_named(pid: int, name: str) -> set[Path]:
    found = set()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # it has ended
            if (thread / "comm").read_text() == name:
                found.add(thread)
    return found


async def wait_for_exit(pid: int) -> None:
    """Return when a process has ended. Where the system can't tell, as on macOS, never."""
    try:
        descriptor = os.pidfd_open(pid)
    except ProcessLookupError:
        return None
    except (AttributeError, OSError):
        return await anyio.sleep_forever()
    try:
        await anyio.wait_readable(descriptor)
    finally:
        os.close(descriptor)
