"""Turning what a program writes for a terminal into plain text, by the grammar of ECMA-48."""

from __future__ import annotations

import re

_CONTROL = r"\[[0-?]*[ -/]*"
_STRING = r"[\]PX^_][^\a\x1b\n]*"
SEQUENCE = re.compile(rf"(\x1b(?:{_CONTROL}[@-~]|{_STRING}(?:\a|\x1b\\)|[ -/]*[0-~]))")

_UNFINISHED = re.compile(rf"\x1b(?:{_CONTROL}|{_STRING}\x1b?|[ -/]*)\Z")
_LONGEST_SEQUENCE = 4096
_UNSEEN = re.compile(r"[\0-\a\x0e-\x1f\x7f]")
_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")
_CURSOR_UP = re.compile(r"\x1b\[([0-9]{0,4})[AF]")
_LONE_CR = re.compile(r"\r(?![\r\n])")
_MOVE_OR_SEQUENCE = re.compile(rf"(\n|\r+|\x08+)|{SEQUENCE.pattern}")
_SHORTENED_LINES = 32


def finished(text: str) -> str:
    """Leave off the beginning of a sequence whose end is still to come."""
    found = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_SEQUENCE))
    return text[: found.start()] if found else text


def plain(text: str) -> str:
    """Remove the sequences. A line that is written over, like a progress bar's, becomes several."""
    text = re.sub("\r\r+", "\r", _UNSEEN.sub("", SEQUENCE.sub("", text)))
    return text.replace("\r\n", "\n").replace("\n\r", "\n").strip("\r").replace("\r", "\n")


def has_controls(text: str) -> bool:
    """Whether `resolve` could change the text."""
    return "\r" in text or "\x1b" in text or "\b" in text


def resolve(text: str, width: int = 0, column: int = 0) -> str:
    """Remove the sequences, and of a line that is written over keep only its last state.

    For a terminal's output, give its `width` and the `column` at which the text begins.
    """
    if not has_controls(text):
        return text
    if not _is_redrawn(text) and "\b" not in text and not _CURSOR_UP.search(text):
        return SEQUENCE.sub("", text)
    rows: list[list[str]] = [[""] * column]
    row = 0
    for token in _MOVE_OR_SEQUENCE.split(_COLOUR.sub("", text)):
        if not token:
            continue
        if token == "\n":
            row, column = row + 1, 0
            if row == len(rows):
                rows.append([])
        elif token == "\r" and column > width > 0 and column % width == 1:
            column -= 1  # readline wraps a long line by writing a space past its edge, then a CR
        elif token[0] == "\r" or token in ("\x1b[G", "\x1b[0G", "\x1b[1G"):
            column = 0
        elif token[0] == "\b":
            column = max(column - len(token), 0)
        elif token[0] != "\x1b" or not SEQUENCE.fullmatch(token):
            rows[row][column:] = token  # the rest goes too: "done" over "loading" isn't "doneing"
            column = len(rows[row])
        elif up := _CURSOR_UP.fullmatch(token):
            row, column = max(row - int(up[1] or 1), 0), 0
        elif token in ("\x1b[K", "\x1b[0K", "\x1b[2K"):
            del rows[row][0 if token == "\x1b[2K" else column :]
    return "\n".join(map("".join, rows))


def drop_redraws(text: str) -> str:
    """Shorten a piece of output quickly, by leaving out states of lines that `resolve` would."""
    if "\r" not in text:
        return text
    *lines, rest = text.split("\n", _SHORTENED_LINES)
    if "\n" in rest or not _is_redrawn(text):  # of many short lines, there is little to gain
        return text
    return "\n".join(map(_first_and_last_states, [*lines, rest]))


def _first_and_last_states(line: str) -> str:
    """The first may end a line of the piece before. The very last may be only a sequence."""
    states = line.rsplit("\r", 2)
    if len(states) < 3 or _CURSOR_UP.search(line) or not SEQUENCE.sub("", states[1] + states[2]):
        return line
    return "\r".join([states[0].partition("\r")[0], *states[1:]])


def _is_redrawn(text: str) -> bool:
    """Whether a CR goes back over a line. In a file that has no LF, it ends one instead."""
    return bool(_LONE_CR.search(text)) and (
        text[0] == "\r" or "\n" in text or "%" in text or "\x1b" in text
    )
