"""Walking and listing a tree of files. It is done in a fork, as a tree may have no end."""

from __future__ import annotations

import itertools
import os
import stat

from sandbox.in_box import ON_GATEWAY, Record, files

from .gitignore import Rules
from .globs import GENERATED, MARKS_OF_GENERATED, glob_matcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import TypeVar

    T = TypeVar("T")

    #: A name from the root, its entry, and whether git ignores it.
    Found = tuple[str, os.DirEntry[str], bool]

if ON_GATEWAY:
    from typing import Literal

    EntryType = Literal["file", "directory", "symlink", "other"]

_TYPES: dict[int, EntryType] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}
_SKIPPED_SHOWN, _SKIPPED_CHARS = 20, 300
#: What an entry or a match is charged to the result's size, beside its text.
_OVERHEAD_CHARS = 20
_GLOB_ADVICE = (
    "No name matches `glob`. One with a slash must match all of a file's name from `path`, as in "
    "src/**/*.py or **/tests/*. Write alternatives as *.{js,ts}. It can't exclude."
)


class Entry(Record, omit_defaults=True):
    name: str
    type: EntryType
    size: int
    #: Seconds since 1970.
    modified: int
    target: str | None = None
    #: Whether a .gitignore names it.
    ignored: bool = False


class Skipped(Record):
    path: str
    reason: str


class Listing(Record):
    path: str
    #: The directory's permissions.
    mode: int
    entries: list[Entry]
    truncated: bool
    skipped: list[Skipped]
    #: Why nothing was found, if the call may be at fault.
    note: str | None


class Walk:
    """A tree's entries in order of name. Links aren't followed."""

    def __init__(self, glob: str | None, skip_ignored: bool) -> None:
        self._skipped: list[Skipped] = []
        #: The first generated directory of each name.
        self._generated: dict[str, Skipped] = {}
        #: Advice for the caller, for as long as no name has matched its glob.
        self.note = _GLOB_ADVICE if glob else None
        self._wanted = glob_matcher(glob) if glob else bool
        self._skip_ignored = skip_ignored

    def entries(self, root: str, depth: int) -> Iterator[Found]:
        return self._below(_children(root), depth, "", Rules.above(root))

    def skip(self, path: str, reason: str | None) -> None:
        if len(self._skipped) < _SKIPPED_SHOWN:
            self._skipped.append(_skipped(path, reason or ""))

    def skipped(self, found: bool) -> list[Skipped]:
        """What was left out, and why. Generated directories matter only if nothing was `found`."""
        return [*self._skipped, *([] if found else self._generated.values())][:_SKIPPED_SHOWN]

    def _below(
        self, children: dict[str, os.DirEntry[str]], depth: int, prefix: str, rules: Rules | None
    ) -> Iterator[Found]:
        """Without `rules`, the directory itself is ignored, and so all that it holds."""
        if rules and ".git" in children:  # a repository of its own
            rules = Rules()
        if rules and ".gitignore" in children:
            rules = rules.adding(children[".gitignore"].path, start=len(prefix))
        for _, entry in sorted(children.items()):
            name, is_directory = prefix + entry.name, entry.is_dir(follow_symlinks=False)
            wanted, descend = self._wanted(name), is_directory and depth > 1
            if not wanted and not descend:
                continue
            if wanted:
                self.note = None
            ignored = not rules or rules.ignore(name, is_directory)
            if ignored and self._skip_ignored:
                self.skip(entry.path, ".gitignore")
                continue
            if wanted:
                yield name, entry, ignored
            if descend and (inner := self._enter(entry)):
                yield from self._below(inner, depth - 1, name + "/", None if ignored else rules)

    def _enter(self, directory: os.DirEntry[str]) -> dict[str, os.DirEntry[str]] | None:
        try:
            if directory.name not in GENERATED:
                children = _children(directory.path)
                if children.keys().isdisjoint(MARKS_OF_GENERATED):
                    return children
            self._generated.setdefault(directory.name, _skipped(directory.path, "generated"))
        except OSError as error:
            self.skip(directory.path, error.strerror)
        return None


def _skipped(path: str, reason: str) -> Skipped:
    return Skipped(display_path(path)[:_SKIPPED_CHARS], reason)


def _children(directory: str) -> dict[str, os.DirEntry[str]]:
    return {entry.name: entry for entry in os.scandir(directory)}


def list_entries(
    path: str,
    depth: int,
    glob: str | None,
    skip_ignored: bool,
    offset: int,
    limit: int,
    max_chars: int,
) -> Listing:
    """List a directory, down to `depth` levels."""
    path = files.resolve(path)
    walk = Walk(glob, skip_ignored)

    def described() -> Iterator[tuple[Entry, int]]:
        for name, entry, ignored in itertools.islice(walk.entries(path, depth), offset, None):
            try:
                status = entry.stat(follow_symlinks=False)
                target = os.readlink(entry.path) if entry.is_symlink() else None
            except OSError as error:
                walk.skip(entry.path, error.strerror)
                continue
            kind = _TYPES.get(stat.S_IFMT(status.st_mode), "other")
            facts = Entry(name, kind, status.st_size, int(status.st_mtime), target, ignored)
            yield facts, len(name) + len(target or "")

    entries, truncated = take(described(), limit, max_chars)
    skipped = walk.skipped(found=bool(glob and entries))
    return Listing(path, os.stat(path).st_mode & 0o777, entries, truncated, skipped, walk.note)


def take(items: Iterator[tuple[T, int]], limit: int, max_chars: int) -> tuple[list[T], bool]:
    """Return as many of some (item, size) as fit, and whether there were more."""
    taken: list[T] = []
    for item, size in items:
        max_chars -= size + _OVERHEAD_CHARS
        if len(taken) == limit or (taken and max_chars < 0):
            return taken, True
        taken.append(item)
    return taken, False


def display_path(path: str) -> str:
    """A path as the other tools take it: from the workspace, if it is in there."""
    workspace = os.environ["WORKSPACE"] + "/"
    return path[len(workspace) :] if path.startswith(workspace) else path
