"""Compiling a caller's regular expression, and explaining one that finds nothing."""

from __future__ import annotations

import re

from sandbox.in_box import InvalidParams

#: An escape, a class, or a character beyond ASCII.
_REGEX_TOKEN = r"\\.|\[\^?]?(?:\\.|[^]\\])*]|[^\0-\x7f]"


def for_finding(pattern: str, flags: int) -> re.Pattern[str]:
    """Compile a pattern, to learn whether a text has a match. A bad one raises InvalidParams.

    A leading `.*` goes: the answer is the same without it, and with it a line takes its length
    squared.
    """
    try:
        re.compile(pattern, flags)  # so that a complaint is about what was sent
        return re.compile(re.sub(r"\A((?:\(\?[a-z]+\))?)\.\*\??(?!\+)", r"\1", pattern), flags)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidParams(f"`pattern` is no regular expression: {error}.") from None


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
