"""The portable way: a box packs its own changes into an archive, and unpacks those of others.

An archive is a series of steps, each a line of JSON, and then the line `["end"]`. A "data" step
has the number of its bytes, and they follow the line.
"""

from __future__ import annotations

import os
import stat

from sandbox.in_box import Channel, wire
from sandbox.in_box.users import AsRoot

from .changes import MODE, Change, Scan, compare, file_clock
from .cursor import Cursor
from .pause import Pause
from .steps import TreeReader, TreeWriter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Iterable, Iterator

    from .cursor import Path

_LONGEST_LINE = 256 * 1024 * 1024
#: The key of the scan that stands for a new box.
NEW = ""

#: What the box's files were at its start and at its latest checkpoints, by the gateway's keys.
_scans: dict[str, bytes] = {}


def _pack(root: str, changes: list[Change]) -> Generator[bytes, None, None]:
    import json

    if not changes:
        return
    pending = bytearray()
    with Cursor(root) as cursor:
        for step in TreeReader(cursor).read(changes):
            head, data = ((*step[:2], len(step[2])), step[2]) if step[0] == "data" else (step, b"")
            pending += b"%s\n%s" % (json.dumps(head).encode(), data)
            if len(pending) >= wire.CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending) + b'["end"]\n'


class Unpacker:
    """Makes the changes of archives, one after another, as their bytes come."""

    def __init__(self, root: str, mounts: Iterable[Path] = ()) -> None:
        self._root, self._mounts = root, set(mounts)
        self._writer: TreeWriter | None = None
        self._pending = bytearray()

    def feed(self, data: bytes) -> None:
        import json

        pending = self._pending
        pending += data
        while end := pending.find(b"\n") + 1:
            step = json.loads(pending[:end])
            if step[0] == "data":
                start, end = end, end + max(step[2], 0)
                if len(pending) < end:
                    break
                step[2] = bytes(pending[start:end])
            del pending[:end]
            self._writer = self._writer or TreeWriter(self._root, self._mounts)
            if step[0] == "end":
                self._writer.close()
                self._writer = None
            else:
                self._writer.take(step)
        if len(pending) > _LONGEST_LINE:
            raise ValueError("The checkpoint is damaged: a line of its archive is too long.")

    def finish(self) -> None:
        if self._writer or self._pending:
            raise ValueError("The checkpoint is damaged: its archive is cut short.")


async def note_image(channel: Channel, own: list[str]) -> None:
    """In a new box that starts with an image's files: note them, so that they needn't be saved."""
    start, filesystems = Scan(born=file_clock()), _filesystems("/")
    for path in [(), *(_path(directory) for directory in own)]:
        # A file's ctime tells whether it is new, unless a directory above it was renamed.
        # A plain overlayfs renames none, and so it is spared the scan.
        kind, options = filesystems.get(path, ("", ""))
        if kind and (kind != "overlay" or "redirect_dir=on" in options or "metacopy=on" in options):
            with AsRoot():
                start.add("/", path, _mounts("/", own))
    _scans[NEW] = start.dumps()


async def save(channel: Channel, root: str, own: list[str], since: str, key: str) -> bool:
    """Stream an archive of the changes since a scan. Return whether it is of one instant.

    Args:
        own: The mount points that are parts of the box's own disk.
        key: What to call the scan that this makes.
    """
    _scans.setdefault(NEW, Scan().dumps())
    before = Scan.loads(_scans[since])
    with Pause() as paused:
        await paused.stop()
        now = _scan(root, own)
        pieces = _pack(root, compare(before, now))
        try:
            while True:
                with AsRoot():
                    data = next(pieces, None)
                if data is None:
                    break
                await channel.send(data)
        finally:
            with AsRoot():
                pieces.close()
        now.distrust(set(paused.mapped_names()))
        for stale in _scans.keys() - {NEW, since}:
            del _scans[stale]
        _scans[key] = now.dumps()
        return paused.has_held()


async def restore(channel: Channel, root: str, own: list[str], key: str) -> None:
    """In a new box: unpack the archives that the gateway sends, and scan the result as `key`."""
    unpacker = Unpacker(root, _mounts(root, own))
    while data := await channel.receive():
        with AsRoot():
            unpacker.feed(data)
    unpacker.finish()
    now = _scan(root, own)
    now.distrust(())
    _scans[key] = now.dumps()


def _scan(root: str, own: list[str]) -> Scan:
    with AsRoot():
        scan, device = Scan().add(root, mounts=_mounts(root, own)), os.stat(root).st_dev
        if any(line[1:3] == ("tmpfs", device) for line in _mount_table()):
            _add_digests(root, scan)
    return scan


def _add_digests(root: str, scan: Scan) -> None:
    """Tell files by their content too. On a tmpfs, a write through memory may change no date."""
    import hashlib

    with Cursor(root) as cursor:
        for path, entries in scan.directories.items():
            for name, entry in entries.items():
                if stat.S_ISREG(entry[MODE]):
                    digest = hashlib.blake2b(digest_size=16)
                    for step in TreeReader(cursor).files([name], path, path):
                        if step[0] == "data":
                            digest.update(b"%d %s" % step[1:])
                    entries[name] = (*entry, int.from_bytes(digest.digest(), "big"))


def _mounts(root: str, own: list[str]) -> set[Path]:
    return set(_filesystems(root)) - {(), *map(_path, own)}


def _filesystems(root: str) -> dict[Path, tuple[str, str]]:
    """The kind and options of each filesystem that is mounted at or below a directory."""
    top = _path(os.path.realpath(root))
    return {
        path[len(top) :]: (kind, options)
        for path, kind, _, options in _mount_table()
        if path[: len(top)] == top
    }


def _mount_table() -> Iterator[tuple[Path, str, int, str]]:
    """Each mount's path, kind of filesystem, device and options."""
    with open("/proc/self/mountinfo", "rb") as table:
        for line in table:
            fields, _, filesystem = os.fsdecode(line).rstrip("\n").partition(" - ")
            _, _, device, _, escaped, *_ = fields.split(" ")
            kind, _, options = filesystem.split(" ", 2)
            first, *rest = escaped.split("\\")  # each backslash is followed by an octal code
            path = first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)
            yield _path(path), kind, os.makedev(*map(int, device.split(":"))), options


def _path(absolute: str) -> Path:
    return tuple(filter(None, absolute.split("/")))
