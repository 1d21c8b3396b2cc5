"""Making layers for overlayfs: of a running box's changes, and of several layers in one.

This runs on the gateway's host, in the copier: a process with rights over all that boxes write.
"""

from __future__ import annotations

import errno
import marshal
import os
import signal
import stat

from sandbox.in_box import Channel, ToolError, children, run_in_fork, serve

from .changes import LINKS, MODE, OPAQUE, SIZE, WHITEOUT, Change, Renamed, Scan, compare
from .cursor import Cursor
from .links import TOO_MANY, linked_files
from .steps import BLOCK_BYTES, LayerWriter, TreeReader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from .cursor import Path
    from .steps import Step

#: Making files is slow, and shared among processes in batches of this many.
_BATCH = 250
_MAX_PROCESSES = 8
#: A tree, and a scan of its earlier state, that are copied sooner than a process is forked.
_SMALL_BYTES, _SMALL_SCAN_BYTES = 256 * 1024, 8 * 1024
#: Up to this many files are synced one by one. More are quicker synced with their filesystem.
_FEW_FILES = 100


def main() -> None:
    try:
        serve()
    finally:
        children.kill_all()
    os._exit(0)


async def capture(
    channel: Channel,
    upper: str,
    layer: str,
    scans: str,
    *,
    since: str,
    key: str,
    overlay: str,
    has_marks: bool,
    mapped: list[bytes],
    room: int,
) -> tuple[int, bool, list[list[bytes]], list[str]]:
    """Copy what has changed in a paused box's top directory to a new layer.

    Return the layer's bytes, 0 if nothing has changed; whether the changes are those since the
    scan `since`, and not all that the box has made; its `linked_files`; and words for what
    forks won't get.

    Args:
        scans: The directory that keeps the box's scans, by key.
        has_marks: Whether `upper` is part of an overlay, and not a plain directory.
    """
    earlier = f"{scans}/{since or 'none'}"

    def copy(some: list[Change], limit: int, *, with_meta: bool = True) -> int:
        with Cursor(upper) as cursor:
            steps = TreeReader(cursor, overlay).read(some)
            return _write(steps if with_meta else map(_without_meta, steps), layer, overlay, limit)

    def work(limit: int) -> tuple[int, bool, list[list[bytes]], list[str]]:
        now = Scan().add(upper, overlay=overlay if has_marks else "")
        try:
            with open(earlier, "rb") as file:
                changes, is_since = compare(Scan.loads(file.read()), now), True
        except (FileNotFoundError, Renamed):
            changes, is_since = compare(Scan(), now), False
        os.mkdir(layer)
        shares = _split(changes, now, limit)
        size = sum(_in_parallel(lambda share: copy(share, limit, with_meta=False), shares))
        size += copy(changes, limit - size)
        now.distrust(set(map(os.fsdecode, mapped)))
        os.makedirs(scans, exist_ok=True)
        for stale in set(os.listdir(scans)) - {since}:
            os.unlink(f"{scans}/{stale}")
        with open(f"{scans}/{key}", "wb") as saved:
            saved.write(now.dumps())
        linked, not_saved = linked_files(now), _changed_network_files(upper) if has_marks else []
        if linked is None:
            not_saved.append(TOO_MANY)
        return size, is_since, linked or [], not_saved

    # What the earlier scan has may all have been deleted, and each deletion is a file to make.
    had_little = not os.path.exists(earlier) or os.path.getsize(earlier) < _SMALL_SCAN_BYTES
    if had_little and _is_small(upper):
        return work(min(room, 4 * _SMALL_BYTES))
    return await run_in_fork(lambda: work(room))


def _changed_network_files(upper: str) -> list[str]:
    """An image's box has files such as /etc/hosts beside its layer, where they begin undated."""
    with os.scandir(os.path.dirname(upper)) as entries:
        names = [entry.name for entry in entries if entry.is_file() and entry.stat().st_mtime]
    return [f"the changes to /etc/{name}" for name in sorted(names)]


def _is_small(root: str) -> bool:
    """Whether a tree is so small that copying it holds up no other session."""
    pending, left = [root], _SMALL_BYTES
    try:
        while pending:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    left -= max(entry.stat(follow_symlinks=False).st_size, BLOCK_BYTES)
                    if left < 0:
                        return False
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
    except OSError:
        return False
    return True


def _split(changes: list[Change], now: Scan, room: int) -> list[list[Change]]:
    """If there are many files to copy, take them out of the changes, and return them in shares."""
    count = sum(len(change.written) for change in changes)
    processes = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES, count // _BATCH)
    sizes = (now.directories[c.path][name][SIZE] for c in changes for name in c.written)
    # No process knows what the others have written, so only one can stop at the end of the room.
    if processes < 2 or sum(sizes) + count * BLOCK_BYTES > room:
        return []
    shares: list[dict[Path, Change]] = [{} for _ in range(processes)]
    taken = 0
    for change in changes:
        entries, names = now.directories[change.path], change.written
        change.written = [name for name in names if entries[name][LINKS] > 1]
        for name in (name for name in names if entries[name][LINKS] == 1):
            share = shares[taken // _BATCH % processes]
            if change.path not in share:
                for path in (change.path[:depth] for depth in range(len(change.path) + 1)):
                    share.setdefault(path, Change(path))
            share[change.path].written.append(name)
            taken += 1
    return [list(share.values()) for share in shares]


def _without_meta(step: Step) -> Step:
    """A directory's default ACL must not be set while other processes make files in it."""
    return (*step[:2], None, None, None) if step[0] == "directory" else step


def _in_parallel(work: Callable[[list[Change]], int], shares: list[list[Change]]) -> list[int]:
    if shares:  # cancelling signals this process alone
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))
    pipes = []
    for share in shares:
        reading, writing = os.pipe()
        if os.fork() == 0:
            try:
                try:
                    os.write(writing, marshal.dumps((work(share), None)))
                except OSError as error:
                    os.write(writing, marshal.dumps((0, (error.errno, error.strerror))))
            finally:
                os._exit(0)
        os.close(writing)
        pipes.append(reading)
    sizes = []
    for answer in [os.read(pipe, 4096) for pipe in pipes]:
        if not answer:
            raise ToolError("The box's files could not be copied. Try again.")
        size, failure = marshal.loads(answer)
        if failure:
            raise OSError(*failure)
        sizes.append(size)
    return sizes


def _write(steps: Iterable[Step], layer: str, overlay: str, room: int) -> int:
    with LayerWriter(layer, overlay) as writer:
        for step in steps:
            writer.take(step)
            if writer.used > room:
                raise OSError(errno.EFBIG, "It is too large.")
        return writer.used


def merge(layers: list[str], layer: str, overlay: str, room: int, *, alone: bool = False) -> int:
    """Make one layer that shows what several do, and return its bytes.

    Files are copied. Hard links would be quicker, but a box would see their number, and programs
    such as gzip refuse a file that has other names.

    Args:
        layers: The lowest first.
        alone: Whether nothing will be below it, which makes it a plain tree.
    """
    os.mkdir(layer)
    return _write(_merged(layers[::-1], overlay, alone), layer, overlay, room)


def _merged(layers: list[str], overlay: str, alone: bool) -> Iterator[Step]:
    scans = [Scan().add(layer, overlay=overlay) for layer in layers]
    readers = [TreeReader(Cursor(layer), overlay) for layer in layers]
    pending: list[tuple[Path, Path | None]] = [((), ())]  # with where it would be below, unmarked
    while pending:
        path, unmarked = pending.pop()
        sources, below = _locate(path, scans)
        change = Change(path)
        if below != unmarked and not alone:
            change.mark = OPAQUE if below is None else "/" + "/".join(below)
        top = next(iter(sources))
        yield readers[top].directory(change, sources[top])
        seen: set[str] = set()
        for index, source in sources.items():
            files = []
            for name, entry in scans[index].directories[source].items():
                if name in seen:
                    continue
                seen.add(name)
                if stat.S_ISDIR(entry[MODE]):
                    pending.append(((*path, name), None if below is None else (*below, name)))
                elif entry != WHITEOUT:
                    files.append(name)
                elif below is not None and not alone:
                    yield "remove", name
            yield from readers[index].files(files, source, path)


def _locate(path: Path, scans: list[Scan]) -> tuple[dict[int, Path], Path | None]:
    """Look a directory up as overlayfs does, from the top layer down.

    Return its path in each layer that has it, and in the layers below them if those show through.
    """
    sources = {}
    for index, scan in enumerate(scans):
        if path in scan.directories:
            sources[index] = path
        below: Path | None = ()
        for depth, name in enumerate(path):
            here = path[: depth + 1]
            if here not in scan.directories and name in scan.directories.get(path[:depth], ()):
                return sources, None  # a file or a whiteout is in its way
            mark = scan.marks.get(here, name)
            if mark.startswith("/"):
                below = tuple(mark[1:].split("/"))
            elif below is not None:
                below = None if mark == OPAQUE else (*below, mark)
        if below is None:
            return sources, None
        path = below
    return sources, path


def measure(root: str) -> int:
    """The bytes that a tree takes, counted as a box's disk is."""
    import subprocess

    content, files = (
        int(subprocess.run(["du", "-sx", unit, root], capture_output=True).stdout.split()[0])
        for unit in ("-B1", "--inodes")
    )
    return max(content, files * BLOCK_BYTES)


def sync(items: list[str]) -> None:
    """Put items that hold layers safely on disk, unless that was done before."""
    unsynced = [item for item in items if not os.path.exists(f"{item}/synced")]
    scans = {item: Scan().add(item).directories for item in unsynced}
    if sum(len(entries) for scan in scans.values() for entries in scan.values()) > _FEW_FILES:
        import ctypes

        if ctypes.CDLL(None, use_errno=True).syncfs(os.open(unsynced[0], os.O_RDONLY)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        for item, scan in scans.items():
            with Cursor(item) as cursor:
                for path, entries in scan.items():
                    os.fsync(cursor.move(path))
                    for name in (name for name in entries if stat.S_ISREG(entries[name][MODE])):
                        os.fsync(os.open(name, os.O_RDONLY, dir_fd=cursor.fd))
    for item in unsynced:
        open(f"{item}/synced", "wb").close()
