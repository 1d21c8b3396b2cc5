"""Finding the lines that match a pattern. It is done in a fork, as one may take for ever."""

from __future__ import annotations

import itertools
import os
import re

from sandbox.in_box import InvalidParams, Record, ToolError, files

from . import listing, prefilter, regexes
from .text_file import TextFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_LINE_CHARS = 400


class Match(Record, omit_defaults=True):
    path: str
    line: int
    column: int
    text: str
    #: Whether a .gitignore names its file.
    ignored: bool = False
    #: The lines around it, short of those that another match has.
    before: list[str] | None = None
    after: list[str] | None = None


class Matches(Record):
    matches: list[Match]
    truncated: bool
    skipped: list[listing.Skipped]
    #: Why nothing was found, if the call may be at fault.
    note: str | None


def search(
    path: str,
    pattern: str,
    literal: bool,
    ignore_case: bool,
    glob: str | None,
    skip_ignored: bool,
    encoding: str | None,
    context: int,
    limit: int,
    max_chars: int,
) -> Matches:
    """Search a file, or the files below a directory."""
    path = files.resolve(path)
    flags = re.IGNORECASE if ignore_case else 0
    try:
        regex = regexes.for_finding(re.escape(pattern) if literal else pattern, flags)
    except InvalidParams as error:
        raise InvalidParams(f"{error} For plain text, set `literal`.") from None
    regex = regexes.with_either_accents(regex)
    may_match = prefilter.quick_test(regex)
    is_tree = os.path.isdir(path)
    walk = listing.Walk(glob if is_tree else None, skip_ignored)

    def in_file(path: str, ignored: bool) -> Iterator[tuple[Match, int]]:
        with TextFile(path, encoding) as file:
            if file.is_binary or file.is_image:
                if not is_tree:
                    raise ToolError(f"{path} is not text. If it is, pass its `encoding`.")
                return
            found = _matching_lines(file, regex, may_match)
            for number, match, before, after in _with_context(found, path, encoding, context):
                start = max(min(match.start() - 100, len(match.string) - _LINE_CHARS), 0)
                name, text = listing.display_path(path), match.string[start : start + _LINE_CHARS]
                size = len(name) + len(text) + sum(len(line) + 3 for line in before + after)
                around = before or None, after or None
                yield Match(name, number, match.start() + 1, text, ignored, *around), size
            if file.is_garbled and not pattern.isascii():
                walk.skip(path, f"not all {file.encoding}: pass its `encoding`")

    def in_tree() -> Iterator[tuple[Match, int]]:
        for file, ignored in _files_ignored_last(walk, path):
            try:
                yield from in_file(file, ignored)
            except OSError as error:
                walk.skip(file, error.strerror)

    found = in_tree() if is_tree else in_file(path, ignored=False)
    matches, truncated = listing.take(found, limit, max_chars)
    note = None if matches else walk.note or regexes.likely_mistake(pattern, literal)
    return Matches(matches, truncated, walk.skipped(found=bool(matches)), note)


def _files_ignored_last(walk: listing.Walk, root: str) -> Iterator[tuple[str, bool]]:
    """Yield (path, is ignored). Ignored files come last, lest a build crowd out its sources."""
    later = []
    for _, entry, ignored in walk.entries(root, depth=256):
        if not entry.is_file(follow_symlinks=False):
            continue
        if ignored:
            later.append((entry.path, True))
        else:
            yield entry.path, False
    yield from later


def _matching_lines(
    file: TextFile, regex: re.Pattern[str], may_match: Callable[[str], bool]
) -> Iterator[tuple[int, re.Match[str]]]:
    number, passed = 1, ""
    for text in _whole_lines(file):
        number, passed = number + passed.count("\n"), text  # so the last is never counted
        if may_match(text):
            lines = _split(text)
            for index in itertools.compress(itertools.count(), map(regex.search, lines)):
                if match := regex.search(lines[index]):
                    yield number + index, match


def _with_context(
    found: Iterator[tuple[int, re.Match[str]]], path: str, encoding: str | None, context: int
) -> Iterator[tuple[int, re.Match[str], list[str], list[str]]]:
    """Add the lines before and after each match. Only a file that has one is read again."""
    if not context:
        yield from ((number, match, [], []) for number, match in found)
        return
    if not (following := next(found, None)):
        return
    with TextFile(path, encoding) as file:
        lines = itertools.chain.from_iterable(map(_split, _whole_lines(file)))
        position = 1

        def between(start: int, stop: int) -> list[str]:
            nonlocal position
            taken = itertools.islice(lines, max(start - position, 0), stop - position)
            position = stop
            return [line[:_LINE_CHARS] for line in taken]

        while following:
            (number, match), following = following, next(found, None)
            stop = number + 1 + context
            stop = min(stop, following[0]) if following else stop
            yield number, match, between(number - context, number), between(number + 1, stop)


def _split(text: str) -> list[str]:
    lines = text.replace("\r\n", "\n").split("\n")
    if not lines[-1]:
        lines.pop()
    return lines


def _whole_lines(file: TextFile) -> Iterator[str]:
    unended: list[str] = []
    for block in map(file.with_lf, file.blocks()):
        lines, newline, rest = block.rpartition("\n")
        if newline:
            yield "".join([*unended, lines, newline])
            unended.clear()
        unended.append(rest)
    if last := "".join(unended):
        yield last
