"""The regular expressions and globs that callers send."""

from __future__ import annotations

import errno
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_GLOB_MEANINGS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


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


def glob_matcher(glob: str) -> Callable[[str], object]:
    """As in .gitignore, a glob without a slash matches at any depth. `{a,b}` is either."""
    anchored = glob[2:] if glob.startswith("./") else glob if "/" in glob else "**/" + glob
    try:
        return re.compile(_translate(anchored), re.DOTALL).fullmatch
    except re.error as error:
        raise OSError(errno.EDOM, f"`glob` is malformed: {error.msg}.") from None


def _translate(glob: str) -> str:
    return re.sub(r"\*\*/?|\[!?[^][!\\][^][\\]*\]|\{[^{}]*\}|.", _translate_token, glob)


def _translate_token(match: re.Match[str]) -> str:
    token = match[0]
    if token[0] == "{" and len(token) > 1:
        return "(?:" + "|".join(map(_translate, token[1:-1].split(","))) + ")"
    if token[0] == "[" and len(token) > 1:
        return token.replace("[!", "[^")
    return _GLOB_MEANINGS.get(token) or re.escape(token)
