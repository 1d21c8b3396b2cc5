"""What has changed between two snapshots of a document, in as few lines as tell it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from sandbox.server.backends.resources.browser.snapshot.tree import IN_VIEW, SHORT_PAGE_CHARS, Tree

_FOCUS = " [active]"
_REF = re.compile(r"\[ref=\w+\]")
#: Of a longer run of lines that have gone, or have come back, only the first is told.
_MAX_RUN_LINES = 3
_MAX_GONE_CHARS = 120
_MAX_REMEMBERED_LINES = 20_000


class Reader:
    """What the caller knows of a document: its last snapshot, and the lines that have left it."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        #: For each line that has gone, the one that followed it.
        self._gone: dict[str, str] = {}

    def catch_up(self, new: Tree, *, reveal: bool) -> str:
        """Tell how `new` differs: `+` for a line that is new or changed, `-` for one that went.

        Args:
            reveal: Also tell what has come into a long page's viewport.
        """
        old, self.tree = self.tree, new
        before, after = _comparable(old), _comparable(new)
        kept = _common_lines(before, after)
        told: dict[int, str] = {}
        gone: dict[int, list[str]] = {}
        runs = [
            (range(a + 1, next_a), range(b + 1, next_b))
            for (a, b), (next_a, next_b) in pairwise([(-1, -1), *kept, (len(before), len(after))])
            if next_a > a + 1 or next_b > b + 1
        ]
        for _, added in runs:
            told |= self._tell_added(after, added)
        for removed, added in runs:
            if lines := self._tell_removed(before, removed, after, added):
                gone[added.start] = lines
        for a, b in kept:
            if _FOCUS in new.lines[b] and _FOCUS not in old.lines[a]:
                told[b] = f"+ {new.lines[b]}"
            elif reveal and not new.is_short and new.flags[b] & ~old.flags[a] & IN_VIEW:
                told[b] = f"  {new.lines[b]}"
        return _join(new, told, gone)

    def _tell_added(self, after: list[str], added: range) -> dict[int, str]:
        """Lines that return as they were, as a page does after a modal, aren't told again."""
        told, start = {}, added.start
        while start < added.stop:
            end = start + 1
            while end < added.stop and self._gone.get(after[end - 1]) == after[end]:
                end += 1
            if end - start > _MAX_RUN_LINES:
                told[start] = f"+ {self.tree.lines[start]}\n+ … {end - start - 1} more, as before"
            else:
                told |= {index: f"+ {self.tree.lines[index]}" for index in range(start, end)}
            start = end
        return told

    def _tell_removed(
        self, before: list[str], removed: range, after: list[str], added: range
    ) -> list[str]:
        """A line that has only changed is told by its new form, which has the same ref."""
        lines = before[removed.start : removed.stop]
        if len(self._gone) > _MAX_REMEMBERED_LINES:
            self._gone.clear()
        self._gone.update(pairwise(lines))
        refs = {ref for index in added for ref in _REF.findall(after[index])}
        lines = [line for line in lines if refs.isdisjoint(_REF.findall(line))]
        if len(lines) > _MAX_RUN_LINES:
            lines[1:] = [f"… {len(lines) - 1} more"]
        return [
            f"- {line[:_MAX_GONE_CHARS]}{'…' * (len(line) > _MAX_GONE_CHARS)}" for line in lines
        ]


def _join(tree: Tree, told: dict[int, str], gone: dict[int, list[str]]) -> str:
    """Put the lines in order, each new one under its parent. Of many, keep those in view."""
    left_out = 0
    if sum(map(len, [*told.values(), *map("".join, gone.values())])) > SHORT_PAGE_CHARS:
        count = len(told) + len(gone)
        in_view = set(tree.flagged(IN_VIEW))
        told = {index: line for index, line in told.items() if index in in_view}
        gone = {index: lines for index, lines in gone.items() if in_view & {index, index - 1}}
        left_out = count - len(told) - len(gone)
    for index in list(told):
        if (parent := tree.parents[index]) is not None:
            told.setdefault(parent, f"  {tree.lines[parent]}")
    lines = []
    for index in sorted(told.keys() | gone.keys()):
        lines += gone.get(index, [])
        lines += [told[index]] if index in told else []
    if left_out:
        lines.append(f"… {left_out} more changes outside the viewport")
    return "\n".join(lines)


def _comparable(tree: Tree) -> list[str]:
    """A line is the same whether it has the focus or not, and whatever has been put around it."""
    return [line.lstrip(" ").replace(_FOCUS, "") for line in tree.lines]


def _common_lines(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The indices of the lines that have stayed, by patience diff. Difflib can take n² steps."""
    pairs = []
    anchors = [(-1, -1), *_unique_lines_in_order(old, new), (len(old), len(new))]
    for (a, b), (end_a, end_b) in pairwise(anchors):
        while a + 1 < end_a and b + 1 < end_b and old[a + 1] == new[b + 1]:
            a, b = a + 1, b + 1
            pairs.append((a, b))
        tail = [(end_a, end_b)]
        while end_a - 1 > a and end_b - 1 > b and old[end_a - 1] == new[end_b - 1]:
            end_a, end_b = end_a - 1, end_b - 1
            tail.append((end_a, end_b))
        pairs += reversed(tail)
    return pairs[:-1]


def _unique_lines_in_order(old: list[str], new: list[str]) -> Iterator[tuple[int, int]]:
    """The longest sequence of lines that occur once in each, in the same order."""
    old_counts, new_counts = Counter(old), Counter(new)
    places = {line: a for a, line in enumerate(old) if old_counts[line] == new_counts[line] == 1}
    ends: list[int] = []  # for each length, the lowest old index that ends such a sequence
    previous: dict[int, int | None] = {}
    new_places = {places[line]: b for b, line in enumerate(new) if line in places}
    for a in new_places:
        length = bisect_left(ends, a)
        previous[a] = ends[length - 1] if length else None
        ends[length : length + 1] = [a]
    sequence = []
    last = ends[-1] if ends else None
    while last is not None:
        sequence.append((last, new_places[last]))
        last = previous[last]
    return reversed(sequence)
