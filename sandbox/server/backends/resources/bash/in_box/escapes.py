"""Finding a terminal's escape sequences in text, by the grammar of ECMA-48."""

from __future__ import annotations

import re

_CONTROL = r"\[[0-?]*[ -/]*"
_STRING = r"[\]PX^_][^\a\x1b\n]*"
SEQUENCE = re.compile(rf"(\x1b(?:{_CONTROL}[@-~]|{_STRING}(?:\a|\x1b\\)|[ -/]*[0-~]))")

_UNFINISHED = re.compile(rf"\x1b(?:{_CONTROL}|{_STRING}\x1b?|[ -/]*)\Z")
_LONGEST_SEQUENCE = 4096
_UNSEEN = re.compile(r"[\0-\a\x0e-\x1f\x7f]")


def finished(text: str) -> str:
    """Leave off the beginning of a sequence whose end is still to come."""
    found = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_SEQUENCE))
    return text[: found.start()] if found else text


def plain(text: str) -> str:
    """Remove the sequences. A line that is written over, like a progress bar's, becomes several."""
    text = re.sub("\r\r+", "\r", _UNSEEN.sub("", SEQUENCE.sub("", text)))
    return text.replace("\r\n", "\n").replace("\n\r", "\n").strip("\r").replace("\r", "\n")
