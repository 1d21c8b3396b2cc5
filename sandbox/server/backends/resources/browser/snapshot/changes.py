"""What has changed between two snapshots of a document, in as few lines as tell it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise

from sandbox.server.backends.resources.browser.snapshot.tree import IN_VIEW, SHORT_PAGE_CHARS, Tree

_FOCUS = " [active]"
#: The page's own text, which may say anything, or else the mark of the focus.
_TEXT_OR_FOCUS = re.compile(r'(^\| .*|"(?:[^"\\]++|\\.)*+")| \[active\]')
_REF = re.compile(r"\[ref=\w+\]")
#: Of a longer run of lines that have gone, or have come back, only the first is told.
_MAX_RUN_LINES = 3
#: How far back a line is looked for that says where a change is.
_MAX_LANDMARK_DISTANCE = 4
_MAX_KNOWN_LINE_CHARS = 120
_MAX_REMEMBERED_LINES = 20_000


class Reader:
    """What the caller knows of a document: its last snapshot, and the lines that it was shown.

    Lines are remembered by their hashes, as a page can make each one megabytes long.
    """

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._shown: set[int] = set()
        #: For each line that has gone, the run that it went in, and its place there.
        self._gone: dict[int, tuple[list[int], int]] = {}
        self._gone_lines = 0
        #: The lines that the last result showed. None stands for the first view of the page.
        self._just_shown: list[int] | None = None

    def catch_up(self, new: Tree, *, reveal: bool) -> str:
        """Tell how `new` differs: `+` for a line that is new or changed, `-` for one that went.

        Args:
            reveal: Also tell what has come into a long page's viewport.
        """
        old, self.tree = self.tree, new
        before, after = _comparable(old), _comparable(new)
        if max(len(self._shown), self._gone_lines) > _MAX_REMEMBERED_LINES:
            self._shown, self._gone, self._gone_lines = set(), {}, 0
        shown = _view(old) if self._just_shown is None else self._just_shown
        self._shown.update(hash(before[index]) for index in shown)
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
        counts, landmarks = Counter(before), {}
        for removed, added in runs:
            went, came = before[removed.start : removed.stop], after[added.start : added.stop]
            if lines := self._tell_removed(went, came):
                gone[added.start] = lines
            if all(counts[line] > 1 for line in went) and not any(map(_REF.search, came)):
                nearby = range(added.start)[-_MAX_LANDMARK_DISTANCE:]
                if unique := [index for index in nearby if counts[after[index]] == 1]:
                    landmarks[added.start] = unique[-1]
        moved, view = _moved(old, new, kept), set(_view(new))
        for a, b in kept:
            has_entered = new.flags[b] & ~old.flags[a] & IN_VIEW and not new.is_short
            # A filter leaves rows that were far down the page.
            is_uncovered = (
                len(after) < len(before) and b in view and hash(after[b]) not in self._shown
            )
            if b in moved or (_has_focus(new, after, b) and not _has_focus(old, before, a)):
                told[b] = f"+ {new.lines[b]}"
            elif (reveal and has_entered) or is_uncovered:
                told[b] = f"  {new.lines[b]}"
        left_out = _keep_few(new, told, gone)
        self._just_shown = list(told)
        for index, landmark in landmarks.items():
            if index in told or index in gone:
                told.setdefault(landmark, f"  {_abridged(new.lines[landmark])}")
        return _join(new, told, gone, left_out)

    def _tell_added(self, after: list[str], added: range) -> dict[int, str]:
        """Lines that return as they were, as a page does after a modal, aren't told again."""
        told, start, flags = {}, added.start, self.tree.flags
        while start < added.stop:
            run, place = self._gone.get(hash(after[start]), ([], 0))
            end, stop = start + 1, min(added.stop, start + len(run) - place)
            # A run that starts out of view may be left out, and must not take with it what is in.
            while (
                end < stop
                and run[place + end - start] == hash(after[end])
                and not flags[end] & ~flags[start] & IN_VIEW
            ):
                end += 1
            if end - start > _MAX_RUN_LINES:
                told[start] = f"+ {self.tree.lines[start]}\n+ … {end - start - 1} more, as before"
            else:
                told |= {index: f"+ {self.tree.lines[index]}" for index in range(start, end)}
            start = end
        return told

    def _tell_removed(self, went: list[str], came: list[str]) -> list[str]:
        """A line that has only changed is told by its new form, which has the same ref."""
        for was_shown, hashes in groupby(map(hash, went), self._shown.__contains__):
            if was_shown and self._gone_lines <= _MAX_REMEMBERED_LINES:
                run = list(islice(hashes, _MAX_REMEMBERED_LINES))
                self._gone_lines += len(run)
                self._gone.update((line, (run, place)) for place, line in enumerate(run))
        refs = {ref for line in came for ref in _REF.findall(line)}
        lines = [line for line in went if refs.isdisjoint(_REF.findall(line))]
        if len(lines) > _MAX_RUN_LINES:
            lines[1:] = [f"… {len(lines) - 1} more"]
        return [f"- {_abridged(line)}" for line in lines]


def _view(tree: Tree) -> Sequence[int]:
    """The lines that opening the page shows."""
    return range(len(tree.lines)) if tree.is_short else tree.flagged(IN_VIEW)


def _abridged(line: str) -> str:
    return line[:_MAX_KNOWN_LINE_CHARS] + "…" * (len(line) > _MAX_KNOWN_LINE_CHARS)


def _moved(old: Tree, new: Tree, kept: list[tuple[int, int]]) -> set[int]:
    """The lines that have kept their order, but gone from one holder that stayed to another."""
    places: dict[int | None, int | None] = {None: None}
    places.update(kept)
    stayed = set(places.values())
    return {
        b
        for a, b in kept
        if new.parents[b] in stayed and places.get(old.parents[a], new.parents[b]) != new.parents[b]
    }


def _keep_few(tree: Tree, told: dict[int, str], gone: dict[int, list[str]]) -> int:
    """If the changes are many, drop those that are out of view. Return how many were dropped."""
    if sum(map(len, [*told.values(), *map("".join, gone.values())])) <= SHORT_PAGE_CHARS:
        return 0
    count, in_view = len(told) + len(gone), set(tree.flagged(IN_VIEW))
    for index in told.keys() - in_view:
        del told[index]
    for index in gone.keys() - in_view - {index + 1 for index in in_view}:
        del gone[index]
    return count - len(told) - len(gone)


def _join(tree: Tree, told: dict[int, str], gone: dict[int, list[str]], left_out: int) -> str:
    """Put the lines in order, each new one under its parent."""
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
    lines = (line.lstrip(" ") for line in tree.lines)
    return [_TEXT_OR_FOCUS.sub(r"\1", line) if _FOCUS in line else line for line in lines]


def _has_focus(tree: Tree, comparable: list[str], index: int) -> bool:
    return tree.lines[index].lstrip(" ") != comparable[index]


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
