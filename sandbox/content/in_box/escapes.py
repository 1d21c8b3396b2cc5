"""Turning what a program writes for a terminal into plain text, by the grammar of ECMA-48."""

from __future__ import annotations

import itertools
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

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
#: More lines or states than this in one piece are so short that dropping them isn't worth the time.
_SHORTENED_LINES, _MOST_STATES = 32, 2048
_COLOUR_OR_ERASE = re.compile(r"\x1b\[[0-9;:]*[mK]")
#: What stays the same as a meter runs.
_WORD = re.compile(r"[^\W\d_]+|%")
#: What tells a meter from a row with a number: a share, a rate, a bar, a spinner or trailing dots.
_SIGN_OF_METER = re.compile(r"%|(?:B|it|bits)/s|[=#]{3}|[\u2580-\u259f\u2800-\u28ff]|\.\.\.")
#: The 9 of `got 1/9`. In a date, the number after the slash changes or has another slash.
_TOTAL = re.compile(r"(?<![\d/])\d+(?:/| / | of )(\d+)(?![\d/])")
#: A separator of a table's columns, or a move of the cursor.
_NO_METER = re.compile(r"[\t;\x1b\x08]|,\S")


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

    For a terminal's output, give its `width` and the `column` at which the text begins. Elsewhere a
    CR may as well come from a file. So the text before it stays, unless the line began with a CR,
    or what follows erases that text or is a later state of it.
    """
    if not has_controls(text):
        return text
    if not _is_redrawn(text) and "\b" not in text and not _CURSOR_UP.search(text):
        return SEQUENCE.sub("", text)
    rows: list[list[str]] = [[""] * column]
    row = start = 0  # a CR goes back to column `start`, which is after the text that stays
    overwrites, has_returned = width > 0, False
    for token in _MOVE_OR_SEQUENCE.split(_COLOUR.sub("", text)):
        if not token:
            continue
        if token == "\n":
            row, column, start = row + 1, 0, 0
            overwrites, has_returned = width > 0, False
            if row == len(rows):
                rows.append([])
        elif token == "\r" and column > width > 0 and column % width == 1:
            column -= 1  # readline wraps a long line by writing a space past its edge, then a CR
        elif token[0] == "\r" or token in ("\x1b[G", "\x1b[0G", "\x1b[1G"):
            overwrites |= not column or token[0] != "\r"
            column, has_returned = start, True
        elif token[0] == "\b":
            column = max(column - len(token), 0)
        elif token[0] != "\x1b" or not SEQUENCE.fullmatch(token):
            if has_returned and not overwrites and not _replaces(token, "".join(rows[row][start:])):
                rows[row].append("\r")
                start = column = len(rows[row])
            rows[row][column:] = token  # the rest goes too: "done" over "loading" isn't "doneing"
            column, has_returned = len(rows[row]), False
        elif up := _CURSOR_UP.fullmatch(token):
            row, column, start, overwrites = max(row - int(up[1] or 1), 0), 0, 0, True
        elif token in ("\x1b[K", "\x1b[0K", "\x1b[2K"):
            del rows[row][start if token == "\x1b[2K" else column :]
    return "\n".join(map("".join, rows))


def drop_redraws(text: str, line_start: str = "") -> str:
    """Shorten a piece of output quickly, by leaving out states of lines that `resolve` would.

    Args:
        line_start: How the line begins that the piece continues.
    """
    if "\r" not in text:
        return text
    *lines, rest = text.split("\n", _SHORTENED_LINES)
    if "\n" in rest or not _is_redrawn(text):
        return text
    lines.append(rest)
    return "\n".join(map(_first_and_last_states, lines, [line_start, *lines[1:]]))


def _first_and_last_states(line: str, start: str) -> str:
    """Of each run of one meter. The line's own first and last may be parts of others."""
    states = line.split("\r")
    if not 5 <= len(states) <= _MOST_STATES:
        return line
    kept = []
    kind: Callable[[str], object] = _is_only_text if start.startswith("\r") else _meter
    for meter, alike in itertools.groupby(states[1:-1], kind):
        run = list(alike)
        kept += [run[0], run[-1]] if meter and len(run) > 2 else run
    return "\r".join([states[0], *kept, states[-1]])


def _is_only_text(state: str) -> bool:
    state = _COLOUR_OR_ERASE.sub("", state)
    return bool(state) and not has_controls(state)


def _replaces(new: str, old: str) -> bool:
    """Whether text that follows a CR is meant to hide the text before it."""
    if not old.strip() or (not new.strip() and len(new) >= len(old.rstrip())):
        return True
    meter = _meter(old)
    return bool(meter) and meter == _meter(new)


def _meter(state: str) -> frozenset[str]:
    """The words and totals that all states of a meter have. Empty for what may be data instead."""
    state = _COLOUR_OR_ERASE.sub("", state)
    totals = _TOTAL.findall(state)
    if _NO_METER.search(state) or not (totals or _SIGN_OF_METER.search(state)):
        return frozenset()
    return frozenset(_WORD.findall(state) + totals)


def _is_redrawn(text: str) -> bool:
    """Whether a CR goes back over a line. In a file that has no LF, it ends one instead."""
    return bool(_LONE_CR.search(text)) and (
        text[0] == "\r" or "\n" in text or "%" in text or "\x1b" in text
    )
