"""Applying a patch's hunks to a text."""

from __future__ import annotations

import bisect
import itertools
import re

from sandbox.in_box import ToolError

from .edit import nearest_lines
from .patch_format import Change, Hunk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def apply_hunks(text: str, change: Change, path: str, cr_ends_lines: bool = False) -> str:
    """Return the changed text. Lines that the patch leaves alone keep every character.

    New lines end as the line before them does, unless the patch spells out carriage returns.
    """
    ending = r"\r\n|\r|\n" if cr_ends_lines else r"\r?\n"
    parts = re.split(f"({ending})", text)
    lines, ends = parts[::2], parts[1::2]
    final_newline = not lines[-1]
    if final_newline:
        lines.pop()
    else:
        ends.append(ends[-1] if ends else "\n")
    spells_ends = any(line.endswith("\r") for hunk in change.hunks for line in hunk.lines)
    finder = _Finder(lines, is_openai=change.dialect == "openai")
    output: list[str] = []  # a line, its end, the next line and so on
    done = shift = 0
    for number, hunk in enumerate(change.hunks, 1):
        start = finder.find(hunk, done, shift, f"Hunk {number} for {path}")
        shift = start - hunk.start if hunk.start is not None else 0
        output += itertools.chain.from_iterable(zip(lines[done:start], ends[done:start]))
        done = start
        for line in hunk.lines:
            if line[0] == " ":
                output += lines[done], ends[done]
            elif line[0] == "+":
                end = output[-1] if output else ends[0] if ends else "\n"
                output += line[1:], "\n" if spells_ends else end
            done += line[0] != "+"
        if hunk.final_newline is not None:
            final_newline = hunk.final_newline
    output += itertools.chain.from_iterable(zip(lines[done:], ends[done:]))
    return "".join(output if final_newline else output[:-1])


class _Finder:
    """Finds where hunks belong: by their exact lines, or else by ignoring some spaces."""

    def __init__(self, lines: list[str], is_openai: bool) -> None:
        self._lines = lines
        self._is_openai = is_openai
        self._ways: list[Callable[[str], str]] = [_without_cr, str.rstrip]
        if is_openai:
            self._ways.append(str.strip)
        self._indexes: dict[Callable[[str], str], _Index] = {}

    def find(self, hunk: Hunk, first: int, shift: int, name: str) -> int:
        """The index of the hunk's first line, which is `first` or later."""
        old, count = hunk.old_lines(), len(self._lines)
        must_be_unique = hunk.start is None and not self._is_openai
        for anchor in hunk.anchors:
            if (found := self._index(str.strip).after([anchor], first)) is not None:
                first = found + (not old or old[0].strip() != anchor)
            else:  # it may lie behind us, as when two hunks are in one function
                must_be_unique |= self._index(str.strip).after([anchor], 0) is None
        wanted = first if hunk.start is None else max(hunk.start + shift, first)
        if hunk.at_end:
            wanted = max(count - len(old), first)
            first = first if self._is_openai else wanted  # there it is only a hint
        if not old:
            if wanted > count:
                raise ToolError(f"{name} goes after line {wanted}, and the file has {count}.")
            if must_be_unique and count and not hunk.at_end:
                raise ToolError(f"{name} needs some of the file's lines around it, to place it.")
            return wanted
        for way in self._ways:
            index = self._index(way)
            found = index.nearest(old, first, wanted)
            if found is None:
                continue
            if must_be_unique and index.after(old, found + 1) is not None:
                raise ToolError(f"{name} fits in several places. Add lines around it.")
            return found
        if self._index(_without_cr).after(old, 0) is not None:
            raise ToolError(f"{name} is out of place. Hunks must be in order, and not overlap.")
        nearest = nearest_lines("\n".join(self._lines), "\n".join(old), "the hunk")
        raise ToolError(f"{name} doesn't fit, so no file was changed. {nearest}")

    def _index(self, way: Callable[[str], str]) -> _Index:
        if way not in self._indexes:
            self._indexes[way] = _Index(self._lines, way)
        return self._indexes[way]


class _Index:
    """Lines in one string, so that `str.find` does the searching."""

    def __init__(self, lines: list[str], normalize: Callable[[str], str]) -> None:
        self._normalize = normalize
        self._text = self._join(lines)
        lengths = (len(normalize(line)) + 1 for line in lines)
        self._starts = list(itertools.accumulate(lengths, initial=0))

    def after(self, lines: list[str], first: int) -> int | None:
        """The first place where the lines are, from line `first` on."""
        return self._line_at(self._text.find(self._join(lines), self._start(first)))

    def nearest(self, lines: list[str], first: int, wanted: int) -> int | None:
        """The place nearest to line `wanted`, from line `first` on."""
        joined = self._join(lines)
        end = self._start(wanted) + len(joined)
        before = self._line_at(self._text.rfind(joined, self._start(first), end))
        if before == wanted:
            return wanted
        places = [place for place in (self.after(lines, wanted), before) if place is not None]
        return min(places, key=lambda place: abs(place - wanted), default=None)

    def _join(self, lines: list[str]) -> str:
        return "\n".join(["", *map(self._normalize, lines), ""])

    def _start(self, line: int) -> int:
        return self._starts[min(line, len(self._starts) - 1)]

    def _line_at(self, position: int) -> int | None:
        return None if position < 0 else bisect.bisect_left(self._starts, position)


def _without_cr(line: str) -> str:
    return line.rstrip("\r")
