"""Which names and lines a caller wants: its regular expressions and globs."""

from __future__ import annotations

import itertools
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

#: An escape, a class, or a character beyond ASCII.
_REGEX_TOKEN = r"\\.|\[\^?]?(?:\\.|[^]\\])*]|[^\0-\x7f]"
#: `re` takes these for i and s when it ignores case, but `str.lower` doesn't.
_FOLDED_TO_ASCII = "\u0130\u0131\u017f"
_NEEDS_TESTED = 4


def for_finding(pattern: str, flags: int) -> re.Pattern[str]:
    """Compile a pattern, to learn whether a text has a match. A bad one raises ValueError.

    A leading `.*` goes: the answer is the same without it, and with it a line takes its length
    squared.
    """
    try:
        re.compile(pattern, flags)  # so that a complaint is about what was sent
        return re.compile(re.sub(r"\A((?:\(\?[a-z]+\))?)\.\*\??(?!\+)", r"\1", pattern), flags)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"`pattern` is no regular expression: {error}.") from None


def with_either_accents(regex: re.Pattern[str]) -> re.Pattern[str]:
    """Have `é` match an `e` with a combining accent too, which is how macOS often saves it."""
    if regex.pattern.isascii():
        return regex
    import unicodedata

    def either(token: re.Match[str]) -> str:
        parted = unicodedata.normalize("NFD", token[0])
        return f"(?:{token[0]}|{parted})" if len(token[0]) == 1 and parted != token[0] else token[0]

    try:
        return re.compile(re.sub(_REGEX_TOKEN, either, regex.pattern), regex.flags)
    except re.error:  # as in a look-behind, which must have one length
        return regex


def quick_test(regex: re.Pattern[str]) -> Callable[[str], bool]:
    """Return a test that a text fails only if none of its lines can match.

    It looks for the plain words that any match must hold, many times faster than `re` would.
    """
    parser = getattr(re, "_parser", None) or re.sre_parse  # type: ignore[attr-defined]
    needs = sorted(_needs(parser.parse(regex.pattern, regex.flags)), key=_shortest, reverse=True)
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


def _needs(parsed: Any) -> Iterator[list[str]]:
    """Lists of words, such that every match holds a word of each."""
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


def likely_mistake(pattern: str, literal: bool) -> str | None:
    """Why a pattern that matched no line may not mean what its author thought."""
    escapes = [] if literal else re.findall(r"\\.", re.sub(r"\[\^[^]]*\]", "", pattern))
    if "\n" in pattern or r"\n" in escapes:
        return "`pattern` is tried on one line at a time, without its end. Search for one line."
    if {r"\|", r"\<", r"\>"}.intersection(escapes) or (not literal and "[[:" in pattern):
        return (
            r"`pattern` has Python's syntax: a|b, \b and \s, not grep's a\|b, \< and [[:space:]]."
        )
    return None
