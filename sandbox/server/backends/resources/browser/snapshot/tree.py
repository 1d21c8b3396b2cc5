"""A snapshot as lines, and the parts of one that are worth a reader's while."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

#: A line's flags, as in in_page/tree.js.
IN_VIEW, IN_SCOPE = 1, 2
#: A page with no more characters is told whole. Of a longer one, what is in the viewport is told.
SHORT_PAGE_CHARS = 4000
_MAX_MATCHES = 50
#: The most lines of a list item or the like that come along with a match in it.
_MAX_ITEM_LINES = 12
_MAX_FOLLOWING_LINES = 3
_MAX_GAP_HEADINGS = 8
#: A longer line is cut in a view, so that one paragraph can't take all the room.
_MAX_VIEW_LINE_CHARS = 5000
_ITEM = re.compile(r" *(listitem|article|row|clickable|group)\b")
_HEADING = re.compile(r' *heading ("(?:[^"\\]|\\.){1,80}")')


class View(NamedTuple):
    text: str
    #: Where the whole snapshot goes on, if some of it is left out.
    next_offset: int | None


class Tree:
    """A tab's snapshot: a node a line, indented by its depth.

    Args:
        flagged: What in_page/lines.js wrote. Each line starts with a line break and its flags.
        document: Tells the tab and its document from all others.
    """

    def __init__(self, flagged: str, document: tuple[int, int]) -> None:
        lines = flagged.split("\n")[1:]
        self.lines = [line[1:] for line in lines]
        self.flags = [int(line[0]) for line in lines]
        self.text = "\n".join(self.lines)
        self.document = document

    @property
    def is_short(self) -> bool:
        return len(self.text) <= SHORT_PAGE_CHARS

    @cached_property
    def parents(self) -> list[int | None]:
        """For each line, the index of the line that holds it."""
        parents: list[int | None] = []
        path: list[int] = []
        for index, line in enumerate(self.lines):
            del path[_depth(line) :]
            parents.append(path[-1] if path else None)
            path.append(index)
        return parents

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.lines)]

    def flagged(self, flag: int) -> list[int]:
        return [index for index, flags in enumerate(self.flags) if flags & flag]

    def viewport(self, max_chars: int) -> View:
        """What is in the viewport, with a line for each stretch that is left out."""
        told: list[str] = []
        next_offset, start = None, 0
        for index in [*self._with_ancestors(self.flagged(IN_VIEW)), len(self.lines)]:
            is_last = index == len(self.lines) or max_chars < len(self._cut(index))
            end = len(self.lines) if is_last else index
            if end > start:
                told.append(self._describe_gap(start, end))
                # A gap that opens a page or a container is above the viewport, unless it is all.
                if not next_offset and (is_last or (start and self.parents[start] != start - 1)):
                    next_offset = self._offsets[start]
            if is_last:
                break
            told.append(self._cut(index))
            max_chars -= sum(len(line) + 1 for line in told[-2 if end > start else -1 :])
            start = index + 1
        return View("\n".join(told), next_offset)

    def excerpt(self, flag: int, texts: Collection[str]) -> str:
        """The lines with a flag, if one is given. With `texts`, the matches among them."""
        indices = self.flagged(flag) if flag else range(len(self.lines))
        if not texts:
            depth = min((_depth(self.lines[index]) for index in indices), default=0)
            return "\n".join(self.lines[index][depth:] for index in indices)
        wanted = [" ".join(text.casefold().split()) for text in texts]
        wanted += [text.replace("\\", "\\\\").replace('"', '\\"') for text in wanted]  # as quoted
        folded = ((index, self.lines[index].casefold()) for index in indices)
        matches = [index for index, line in folded if any(text in line for text in wanted)]
        near = (line for match in matches[:_MAX_MATCHES] for line in self._around(match))
        told = [self.lines[index] for index in self._with_ancestors(near)]
        if len(matches) > _MAX_MATCHES:
            told.append(f"… {len(matches) - _MAX_MATCHES} more matches")
        return "\n".join(told) or "… no matches"

    def _around(self, match: int) -> range:
        """A match with the item that it is in, or with what it holds, or with what it labels."""
        parent, line = self.parents[match], self.lines[match]
        in_item = parent is not None and _ITEM.match(self.lines[parent])
        if parent is not None and in_item and len(item := self._subtree(parent)) <= _MAX_ITEM_LINES:
            return item
        if len(subtree := self._subtree(match)) > 1 or "[ref=" in line:
            return subtree
        following = range(match + 1, min(len(self.lines), match + 1 + _MAX_FOLLOWING_LINES))
        control = next((index for index in following if "[ref=" in self.lines[index]), match + 1)
        return range(match, min(control + 1, len(self.lines)))

    def _subtree(self, root: int) -> range:
        """A line and those that it holds, up to one more than an item may have."""
        end, last = root + 1, min(len(self.lines), root + _MAX_ITEM_LINES + 1)
        while end < last and _depth(self.lines[end]) > _depth(self.lines[root]):
            end += 1
        return range(root, end)

    def _with_ancestors(self, indices: Iterable[int]) -> list[int]:
        found: set[int] = set()
        for start in indices:
            index: int | None = start
            while index is not None and index not in found:
                found.add(index)
                index = self.parents[index]
        return sorted(found)

    def _cut(self, index: int) -> str:
        line = self.lines[index]
        if len(line) <= _MAX_VIEW_LINE_CHARS:
            return line
        rest = self._offsets[index] + _MAX_VIEW_LINE_CHARS
        return f"{line[:_MAX_VIEW_LINE_CHARS]}… more from offset {rest}"

    def _describe_gap(self, start: int, end: int) -> str:
        lines = self.lines[start:end]
        note = f"{' ' * _depth(lines[0])}… {len(lines)} more from offset {self._offsets[start]}"
        if sum(map(len, lines)) <= len(note):
            return "\n".join(lines)
        headings = [found[1] for line in lines if (found := _HEADING.match(line))]
        if len(headings) > _MAX_GAP_HEADINGS:
            headings[_MAX_GAP_HEADINGS:] = ["…"]
        return f"{note}, with {', '.join(headings)}" if headings else note


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip(" "))
