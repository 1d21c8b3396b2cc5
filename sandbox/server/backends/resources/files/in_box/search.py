"""Finding the lines that match a pattern. It is done in a fork, as one may take for ever."""

from __future__ import annotations

import errno
import itertools
import os
import re

from sandbox.in_box import Channel, files, forked

from . import listing, regexes
from .text_file import TextFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_LINE_CHARS = 400


async def search(channel: Channel, path: str, **arguments: Any) -> object:
    return await forked.run_in_fork(lambda: _search(files.resolve(path), **arguments))


def _search(
    path: str,
    pattern: str,
    literal: bool,
    ignore_case: bool,
    glob: str | None,
    skip_ignored: bool,
    encoding: str | None,
    limit: int,
    max_chars: int,
) -> dict[str, object]:
    flags = re.IGNORECASE if ignore_case else 0
    try:
        regex = regexes.for_finding(re.escape(pattern) if literal else pattern, flags)
    except ValueError as error:
        raise OSError(errno.EDOM, f"{error} For plain text, set `literal`.") from None
    regex = regexes.with_either_accents(regex)
    may_match = regexes.quick_test(regex)
    is_tree = os.path.isdir(path)
    walk = listing.Walk(glob if is_tree else None, skip_ignored)

    def in_file(path: str, ignored: bool) -> Iterator[tuple[object, int]]:
        with TextFile(path, encoding) as file:
            if file.is_binary or file.is_image:
                if not is_tree:
                    raise ValueError(f"{path} is not text. If it is, pass its `encoding`.")
                return
            for number, match in _matching_lines(file, regex, may_match):
                start = max(min(match.start() - 100, len(match.string) - _LINE_CHARS), 0)
                name, text = listing.shown(path), match.string[start : start + _LINE_CHARS]
                place = {"path": name, "line": number, "column": match.start() + 1}
                yield {**place, "text": text, "ignored": ignored}, len(name) + len(text)
            if file.is_garbled and not pattern.isascii():
                walk.skip(path, f"not all {file.encoding}: pass its `encoding`")

    def in_tree() -> Iterator[tuple[object, int]]:
        for file, ignored in _files_ignored_last(walk, path):
            try:
                yield from in_file(file, ignored)
            except OSError as error:
                walk.skip(file, error.strerror)

    found = in_tree() if is_tree else in_file(path, ignored=False)
    matches, truncated = listing.take(found, limit, max_chars)
    note = None if matches else walk.note or regexes.likely_mistake(pattern, literal)
    return {"matches": matches, "truncated": truncated, "skipped": walk.skipped, "note": note}


def _files_ignored_last(walk: listing.Walk, root: str) -> Iterator[tuple[str, bool]]:
    """So that what was built from the sources never crowds them out of a result."""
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
            lines = text.replace("\r\n", "\n").split("\n")
            if not lines[-1]:
                lines.pop()
            for index in itertools.compress(itertools.count(), map(regex.search, lines)):
                if match := regex.search(lines[index]):
                    yield number + index, match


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
