"""Which names the `.gitignore` files of a tree leave out, by the rules of gitignore(5)."""

from __future__ import annotations

import itertools
import os
import re

from .globs import translate_glob
from .text_file import TextFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LARGEST_FILE = 1024 * 1024
_TRAILING_SPACES = re.compile(r"(?<![\\ ]) +\Z")


class Rules:
    """The rules that hold in one directory. Names are from the root of the walk."""

    def __init__(self, files: tuple[_File, ...] = ()) -> None:
        self._files = files  # the nearest first, as it has the last word

    @classmethod
    def above(cls, root: str) -> Rules:
        """The rules that `root` inherits from its parents, up to the repository or workspace."""
        directory, lead, files = os.path.realpath(root), "", []
        while directory != os.environ["WORKSPACE"] and not os.path.lexists(directory + "/.git"):
            directory, name = os.path.split(directory)
            if not name:
                return cls()
            lead = f"{name}/{lead}"
            files.append(_File(directory + "/.gitignore", lead, 0))
        return cls(tuple(files))

    def adding(self, path: str, start: int) -> Rules:
        """Add the rules of a file. Its directory is the first `start` characters of each name."""
        return Rules((_File(path, "", start), *self._files))

    def ignore(self, name: str, is_directory: bool) -> bool:
        for file in self._files:
            if (verdict := file.verdict(name, is_directory)) is not None:
                return verdict
        return False


class _File:
    """One .gitignore. To it, a name of the walk is `lead` and then the name from `start` on."""

    def __init__(self, path: str, lead: str, start: int) -> None:
        self._lead, self._start = lead, start
        #: Runs of lines of one kind, last first: whether they ignore, are anchored, and match.
        self._runs: list[tuple[bool, bool, Callable[[str], object]]] = []
        for negated, lines in itertools.groupby(_read(path)[::-1], lambda line: line[0] == "!"):
            by_anchoring: dict[bool, list[str]] = {}
            for line in lines:
                glob = line[1:] if negated else line
                by_anchoring.setdefault("/" in glob.rstrip("/"), []).append(glob)
            for anchored, globs in by_anchoring.items():
                self._runs.append((not negated, anchored, _matcher(globs)))

    def verdict(self, name: str, is_directory: bool) -> bool | None:
        end = "\0" if is_directory else ""  # which no name holds
        whole, last = self._lead + name[self._start :] + end, name.rpartition("/")[2] + end
        for ignores, anchored, matches in self._runs:
            if matches(whole if anchored else last):
                return ignores
        return None


def _read(path: str) -> list[str]:
    try:
        with TextFile(path) as file:
            text = "".join(file.blocks()) if file.size <= _LARGEST_FILE else ""
    except OSError:
        return []
    lines = (_TRAILING_SPACES.sub("", line) for line in text.splitlines())
    return [line for line in lines if line and line[0] != "#"]


def _matcher(globs: list[str]) -> Callable[[str], object]:
    """Join globs in one expression, which is quicker both to compile and to try."""
    sources = (
        translate_glob(glob.strip("/"), as_git=True) + ("\0" if glob.endswith("/") else "\0?")
        for glob in globs
    )
    try:
        return re.compile("|".join(sources), re.DOTALL).fullmatch
    except re.error:  # to git, a malformed line matches nothing
        singles = [_matcher([glob]) for glob in globs] if len(globs) > 1 else []
        return lambda name: any(matches(name) for matches in singles)
