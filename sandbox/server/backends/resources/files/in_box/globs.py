"""Which names a walk takes: those that match a glob, outside generated directories."""

from __future__ import annotations

import re

from sandbox.in_box import InvalidParams

from .regexes import with_either_accents

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

#: Directories that nobody wrote by hand, known by their name or by a file that they hold.
GENERATED = {".git", ".hg", ".svn", "node_modules", "__pycache__"}
MARKS_OF_GENERATED = {"pyvenv.cfg", "CACHEDIR.TAG"}

_GLOB_MEANINGS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": r"[^/\0]"}
_CLASS = r"\[!?[^][!\\][^][\\]*\]"
_GLOB_TOKEN = r"\*\*/?|" + _CLASS + r"|\{[^{}]*\}|."
#: Git has escapes and no braces, and `**` only as a whole part of a path.
_GIT_TOKEN = r"(?<![^/])\*\*(?:/|\Z)|" + _CLASS + r"|\\?."


def glob_matcher(glob: str) -> Callable[[str], object]:
    """Return a test of names. As in .gitignore, a glob without a slash matches at any depth."""
    anchored = glob[2:] if glob.startswith("./") else glob if "/" in glob else "**/" + glob
    try:
        return with_either_accents(re.compile(translate_glob(anchored), re.DOTALL)).fullmatch
    except re.error as error:
        raise InvalidParams(f"`glob` is malformed: {error.msg}.") from None


def translate_glob(glob: str, as_git: bool = False) -> str:
    """The regular expression for a glob. With `as_git`, for a line of .gitignore."""
    if as_git:
        return re.sub(_GIT_TOKEN, _translate_token, glob)
    return re.sub(_GLOB_TOKEN, _translate_token_or_name, glob)


def _translate_token_or_name(match: re.Match[str]) -> str:
    """Brackets also stand for themselves, as web frameworks name folders `[id]`."""
    token, meaning = match[0], _translate_token(match)
    return f"(?:{meaning}|{re.escape(token)})" if token[0] == "[" and len(token) > 1 else meaning


def _translate_token(match: re.Match[str]) -> str:
    token = match[0]
    if token[0] == "{" and len(token) > 1:
        return "(?:" + "|".join(map(translate_glob, token[1:-1].split(","))) + ")"
    if token[0] == "[" and len(token) > 1:
        return r"(?![/\0])" + token.replace("[!", "[^")
    return _GLOB_MEANINGS.get(token) or re.escape(token[-1])
