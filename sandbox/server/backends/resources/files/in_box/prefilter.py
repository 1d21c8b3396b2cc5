"""Skipping text that a regular expression can't match, by the plain words that it requires.

This is the only module that uses `re`'s private parser. The box may have any Python, so whatever
goes wrong with that, the search goes on without a prefilter.
"""

from __future__ import annotations

import itertools
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

#: `re` takes these for i and s when it ignores case, but `str.lower` doesn't.
_FOLDED_TO_ASCII = "\u0130\u0131\u017f"
_NEEDS_TESTED = 4
#: Has every construct that `_needs` reads, so a parser whose tree has another meaning is noticed.
_SAMPLE, _SAMPLE_NEEDS = "ab(c)d*e+?(?i:f)(?:gh|ij)k?", [["ab"], ["c"], ["e"], ["gh", "ij"]]


def quick_test(regex: re.Pattern[str]) -> Callable[[str], bool]:
    """Return a test that a text fails only if none of its lines can match.

    It looks for the plain words that any match must hold, many times faster than `re` would.
    """
    needs = required_words(regex)
    folds = regex.flags & re.IGNORECASE
    if folds:
        needs = [[word.lower() for word in words] for words in needs if "".join(words).isascii()]

    def may_match(text: str) -> bool:
        if folds:
            if not text.isascii() and any(letter in text for letter in _FOLDED_TO_ASCII):
                return True
            text = text.lower()
        return all(any(word in text for word in words) for words in needs[:_NEEDS_TESTED])

    return may_match


def required_words(regex: re.Pattern[str]) -> list[list[str]]:
    """Lists of words, such that every match holds a word of each. The best lists come first."""
    try:
        parse = (getattr(re, "_parser", None) or re.sre_parse).parse  # type: ignore[attr-defined]
        if list(_needs(parse(_SAMPLE))) == _SAMPLE_NEEDS:
            return sorted(_needs(parse(regex.pattern, regex.flags)), key=_shortest, reverse=True)
    except Exception:
        pass
    return []


def _needs(parsed: Any) -> Iterator[list[str]]:
    for is_plain, items in itertools.groupby(parsed, lambda item: item[0].name == "LITERAL"):
        if is_plain:
            yield ["".join(chr(code) for _, code in items)]
            continue
        for kind, parts in items:
            is_group = kind.name == "SUBPATTERN" and not parts[1]  # with no flags of its own
            if is_group or (kind.name in ("MAX_REPEAT", "MIN_REPEAT") and parts[0] > 0):
                yield from _needs(parts[-1])
            elif kind.name == "BRANCH":
                best = [max(_needs(branch), key=_shortest, default=[""]) for branch in parts[-1]]
                yield [word for words in best for word in words]


def _shortest(words: list[str]) -> int:
    return min(map(len, words))
