"""Following the changes below a directory, with inotify or else by scanning it again and again.

The kernel counts inotify's instances and watches for each user of the host, and boxes share one.
So a box takes only a few, and where others have left none it scans.
"""

from __future__ import annotations

import errno
import os
import struct
import time

from sandbox.in_box import Channel, OverLimit, Record, ToolError, files, wait

from .globs import GENERATED, MARKS_OF_GENERATED
from .listing import display_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

#: For all of a box's watches together.
MAX_WATCHES, MAX_DIRECTORIES = 8, 8192
#: The most entries that one watch scans, and the most changes that it reports at once.
MAX_SCANNED, MAX_CHANGES = 100_000, 10_000
_GATHER_SECONDS = 0.05
#: Scans are this many seconds apart, or 20 times what one takes.
_SCAN_SECONDS = 0.5
#: A walk lets the box's other calls run after this many entries.
_ENTRIES_PER_TURN = 200
_MESSAGE_CHARS = 100_000
_ADVICE = "Watch a narrower `path`, or set `recursive` to false."

# From <sys/inotify.h>.
_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED = 0x400, 0x800, 0x4000, 0x8000
_ONLY_DIRECTORY, _EXCLUDE_UNLINKED, _IS_DIRECTORY = 0x1000000, 0x4000000, 0x40000000
_MASK = _MODIFY | _ATTRIB | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF
_EVENT = "iIII"


class Change(Record):
    path: str
    deleted: bool
    directory: bool


class Report(Record):
    """The first says that the watch is ready."""

    changes: list[Change]
    #: Whether changes were lost.
    overflow: bool
    polling: bool


class _NoInotifyError(Exception):
    """The host has no inotify, or no more of it."""


class _Watch:
    """One `file:watch` call."""

    def __init__(self, channel: Channel, path: str, recursive: bool) -> None:
        #: By watch descriptor.
        self.directories: dict[int, str] = {}
        self._channel = channel
        self._is_ready = self._is_polling = False
        # A file is watched through its directory, as editors replace it rather than write to it.
        self._file = None if os.path.isdir(path) else path
        self._root = os.path.dirname(path) if self._file else path
        self._recursive = recursive and not self._file

    async def follow(self) -> None:
        """Report what inotify sees. Raises _NoInotifyError if it can't see everything."""
        try:
            import ctypes

            self._libc = ctypes.CDLL(None, use_errno=True)
            self._errno = ctypes.get_errno
            self._fd: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        except (ImportError, OSError, AttributeError):
            raise _NoInotifyError from None
        if self._fd < 0:
            raise _NoInotifyError
        try:
            await self._walk(self._root, self._add_directory)
            await self._report({}, polling=False)
            while True:
                await wait(read=[self._fd])
                await wait(timeout=_GATHER_SECONDS)
                await self._take_events(os.read(self._fd, 256 * 1024))
        finally:
            os.close(self._fd)
            self.directories.clear()

    async def poll(self) -> None:
        """Report the differences between one scan and the next."""
        before = await self._scan()
        await self._report({}, polling=True, overflow=self._is_ready)
        took = 0.0
        while True:
            await wait(timeout=max(_SCAN_SECONDS, 20 * took))
            self._require_root()
            began = time.process_time()
            now = await self._scan()
            took = time.process_time() - began
            changes = {path: (True, before[path][0]) for path in before.keys() - now.keys()}
            changes.update({p: (False, now[p][0]) for p in now if now[p] != before.get(p)})
            before = now
            await self._report(changes, polling=True)

    async def _take_events(self, events: bytes) -> None:
        changes: dict[str, tuple[bool, bool]] = {}
        #: Files made within this batch. One that is gone by its end was a temporary file.
        made: set[str] = set()
        overflow, offset = False, 0

        def found(entry: os.DirEntry[str]) -> None:
            if len(changes) <= MAX_CHANGES:
                changes[entry.path] = (False, entry.is_dir(follow_symlinks=False))

        while offset < len(events):
            descriptor, mask, _, length = struct.unpack_from(_EVENT, events, offset)
            offset += struct.calcsize(_EVENT) + length
            name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
            overflow = overflow or bool(mask & _OVERFLOW)
            if mask & _IGNORED:
                self.directories.pop(descriptor, None)
            if not name or descriptor not in self.directories:
                continue
            path = os.path.join(self.directories[descriptor], name)
            deleted, is_directory = bool(mask & (_DELETE | _MOVED_FROM)), bool(mask & _IS_DIRECTORY)
            if mask & _CREATE and path not in changes:
                made.add(path)
            changes[path] = (deleted, is_directory)
            if is_directory and mask & _MOVED_FROM:
                self._forget_below(path)
            elif is_directory and mask & (_CREATE | _MOVED_TO) and self._enters(path):
                await self._walk(path, self._add_directory, found)  # it may be full already
        if overflow:  # new directories may be among what was lost, and moved ones
            self._forget_below(self._root, keep=self._root)
            await self._walk(self._root, self._add_directory)
        lasting = {path: how for path, how in changes.items() if not (how[0] and path in made)}
        await self._report(lasting, polling=False, overflow=overflow or len(changes) > MAX_CHANGES)
        self._require_root()

    def _add_directory(self, path: str) -> None:
        if sum(len(watch.directories) for watch in _watches) >= MAX_DIRECTORIES:
            raise OverLimit(f"A box may watch {MAX_DIRECTORIES} directories. {_ADVICE}")
        mask = _MASK | _ONLY_DIRECTORY | _EXCLUDE_UNLINKED
        descriptor = self._libc.inotify_add_watch(self._fd, os.fsencode(path), mask)
        if descriptor >= 0:
            self.directories[descriptor] = path
        elif self._errno() in (errno.ENOSPC, errno.ENOMEM):
            raise _NoInotifyError

    def _forget_below(self, top: str, keep: str | None = None) -> None:
        below = os.path.join(top, "")
        for descriptor, path in list(self.directories.items()):
            if path != keep and (path == top or path.startswith(below)):
                self._libc.inotify_rm_watch(self._fd, descriptor)
                del self.directories[descriptor]

    async def _scan(self) -> dict[str, tuple[bool, object]]:
        """For each path, whether it is a directory, and something that changes when it does."""
        seen: dict[str, tuple[bool, object]] = {}

        def note(entry: os.DirEntry[str]) -> None:
            if len(seen) >= MAX_SCANNED:
                raise OverLimit(f"Without inotify, {MAX_SCANNED} files can be watched. {_ADVICE}")
            try:
                status = entry.stat(follow_symlinks=False)
            except OSError:
                return
            is_directory = entry.is_dir(follow_symlinks=False)
            version = None if is_directory else (status.st_size, status.st_ctime_ns)
            seen[entry.path] = (is_directory, (status.st_mode, version))

        await self._walk(self._root, None, note)
        return seen

    async def _walk(
        self,
        top: str,
        enter: Callable[[str], None] | None,
        visit: Callable[[os.DirEntry[str]], None] | None = None,
    ) -> None:
        """Call `enter` before each directory is read, so that nothing is made in it unseen."""
        waiting, count = [top], 0
        while waiting:
            directory = waiting.pop()
            if enter:
                enter(directory)
            try:
                with os.scandir(directory) as entries:
                    for entry in entries:
                        if visit:
                            visit(entry)
                        if entry.is_dir(follow_symlinks=False) and self._enters(entry.path):
                            waiting.append(entry.path)
                        count += 1
                        if count % _ENTRIES_PER_TURN == 0:
                            await wait(timeout=0)
            except OSError:  # it has gone, or may not be read
                if directory == self._root:
                    raise

    def _enters(self, directory: str) -> bool:
        return (
            self._recursive
            and os.path.basename(directory) not in GENERATED
            and not any(os.path.lexists(f"{directory}/{mark}") for mark in MARKS_OF_GENERATED)
        )

    def _require_root(self) -> None:
        is_unwatched = self._root not in self.directories.values() and not self._is_polling
        if is_unwatched or not os.path.isdir(self._root):
            raise ToolError(f"{_text(self._root)} was deleted or moved, so the watch has ended.")

    async def _report(
        self, changes: dict[str, tuple[bool, bool]], *, polling: bool, overflow: bool = False
    ) -> None:
        self._is_polling = polling
        if overflow or len(changes) > MAX_CHANGES or not self._is_ready:
            await self._channel.tell(Report([], self._is_ready, polling))
            self._is_ready = True
            return
        batch: list[Change] = []
        size = 0
        for path, (deleted, is_directory) in changes.items():
            if self._file in (None, path):
                batch.append(Change(_text(path), deleted, is_directory))
                size += len(path) + 20
            if size > _MESSAGE_CHARS:
                await self._channel.tell(Report(batch, False, polling))
                batch, size = [], 0
        if batch:
            await self._channel.tell(Report(batch, False, polling))


_watches: set[_Watch] = set()


async def watch(channel: Channel, path: str, recursive: bool, poll: bool) -> None:
    """Send Reports until cancelled."""
    if len(_watches) >= MAX_WATCHES:
        raise OverLimit(f"A box may have {MAX_WATCHES} watches. Cancel one.")
    path = os.path.realpath(files.resolve(path))
    os.stat(path)
    running = _Watch(channel, path, recursive)
    _watches.add(running)
    try:
        try:
            if not poll:
                await running.follow()
        except _NoInotifyError:
            pass
        await running.poll()
    finally:
        _watches.remove(running)


def _text(path: str) -> str:
    return os.fsencode(display_path(path)).decode(errors="replace")
