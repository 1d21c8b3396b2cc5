"""Reading how much of the disk a local box uses, and how fast it writes. Every call blocks."""

import subprocess
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from sandbox.in_box import SYSTEM_PATH


def walk(root: Path, prefix: Sequence[str]) -> tuple[int, int]:
    """Return the bytes and the number of files below a directory. `prefix` goes before `du`."""
    with ExitStack() as running:
        walks = [
            running.enter_context(
                subprocess.Popen(
                    [*prefix, "du", "-sx", unit, root],
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={"PATH": SYSTEM_PATH},
                )
            )
            for unit in ("-B1", "--inodes")
        ]
        # It also fails when a file vanishes as it looks, but then it still gives a total.
        content, files = (du.communicate()[0] for du in walks)
    if not (content and files):
        raise OSError(f"`du` could not measure {root}. Is it GNU's?")
    return int(content.split()[0]), int(files.split()[0])


def in_deleted_files(pids: Iterable[int], device: int) -> int:
    """The bytes in files that are open or mapped but have no name, which a walk can't find."""
    sizes = {}
    for pid in pids:
        links: list[Path] = []
        with suppress(OSError):
            links += Path(f"/proc/{pid}/fd").iterdir()
            for mapping in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
                if mapping.endswith(b" (deleted)"):  # only root may follow these links
                    links.append(Path(f"/proc/{pid}/map_files", mapping.split()[0].decode()))
        for link in links:
            with suppress(OSError):
                file = link.stat()
                if file.st_dev == device and file.st_nlink == 0:
                    sizes[file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())


def bytes_written(pids: Iterable[int]) -> dict[int, int]:
    """For each process, what it and its ended children have written to files on disks."""
    written = {}
    for pid in pids:
        with suppress(psutil.Error):
            written[pid] = psutil.Process(pid).io_counters().write_bytes
    return written


def activity(pids: Iterable[int]) -> dict[int, object]:
    """For each process, a value that changes whenever it or a child of it runs."""
    counters: dict[int, object] = {}
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            counters[pid] = (process.cpu_times(), process.num_ctx_switches())
    return counters


def is_running(pid: int) -> bool:
    """Whether a process exists and has not been stopped by a signal."""
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_STOPPED
    return False
