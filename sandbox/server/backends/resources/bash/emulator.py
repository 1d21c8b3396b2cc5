"""Turning a terminal's output into its screen. pyte is slow, so this runs in a worker process."""

import copy
import pickle
import re
import zlib
from contextlib import suppress
from typing import Any

import pyte

from sandbox.content.in_box import escapes

#: pyte misreads sequences of other shapes. Those, and colours (`m`), don't change the text.
_UNDERSTOOD = re.compile(r"\x1b(\[[\d;]*[@-ln-z]|\[\?[\d;]*[hlJK]|[()#].|[78DEHMc])")
_ALTERNATE_SCREEN = frozenset({47, 1047, 1049})


class _Screen(pyte.Screen):
    """pyte's screen, with what programs expect of TERM=xterm-256color. It can be pickled."""

    def __init__(self, columns: int, lines: int) -> None:
        super().__init__(columns, lines)
        #: The start of a sequence whose end is still to come.
        self.unfinished = ""
        self._hidden: tuple[dict[int, Any], int, int] | None = None
        self._last_drawn = ""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"buffer": dict(self.buffer)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["columns"], state["lines"])
        self.buffer.update(state.pop("buffer"))
        vars(self).update(state)

    def text(self) -> str:
        rows = (self.buffer[y] for y in range(self.lines))
        lines = ("".join(row[x].data for x in range(self.columns)).rstrip() for row in rows)
        return "\n".join(lines).rstrip("\n")

    def draw(self, data: str) -> None:
        self._last_drawn = data[-1:]
        if data.isascii() and data.isprintable():
            super().draw(data)
        else:  # pyte drops whatever follows a character that it can't place
            for character in data:
                super().draw(character)

    def repeat(self, count: int = 1) -> None:
        self.draw(self._last_drawn * min(count or 1, self.columns))

    def scroll_up(self, count: int = 1) -> None:
        self._scroll(count or 1)

    def scroll_down(self, count: int = 1) -> None:
        self._scroll(-(count or 1))

    def back_tab(self, count: int = 1) -> None:
        stops = [0, *sorted(stop for stop in self.tabstops if stop < self.cursor.x)]
        self.cursor.x = stops[-min(count or 1, len(stops))]

    def remember_cursor(self, *_: int) -> None:
        self.savepoints.clear()  # a terminal has one place for it, where pyte has a stack
        self.save_cursor()

    def recall_cursor(self, *_: int) -> None:
        kept = list(self.savepoints)
        self.restore_cursor()
        self.savepoints = kept
        self.cursor = copy.copy(self.cursor)

    def delete_lines(self, count: int | None = None) -> None:
        for y in range(self.lines):
            self.buffer[y]  # pyte moves only the rows that exist
        super().delete_lines(count)

    def set_mode(self, *modes: int, **kwargs: Any) -> None:
        if _ALTERNATE_SCREEN.intersection(modes) and not self._hidden:
            self._hidden = (dict(self.buffer), self.cursor.x, self.cursor.y)
            self.buffer.clear()
        super().set_mode(*modes, **kwargs)

    def reset_mode(self, *modes: int, **kwargs: Any) -> None:
        if _ALTERNATE_SCREEN.intersection(modes) and self._hidden:
            (rows, self.cursor.x, self.cursor.y), self._hidden = self._hidden, None
            self.buffer.clear()
            self.buffer.update(rows)
            self._keep_cursor_in_view()
        super().reset_mode(*modes, **kwargs)

    def change_size(self, lines: int, columns: int) -> None:
        """Resize. pyte's own way drops the top rows, even when only those are in use."""
        if (lines, columns) != (self.lines, self.columns):
            self.lines, self.margins = lines, None
            self.resize(columns=columns)
            self.tabstops = set(range(8, columns, 8))
            self._keep_cursor_in_view()

    def _keep_cursor_in_view(self) -> None:
        excess = max(0, self.cursor.y + 1 - self.lines)
        rows = {y: self.buffer[y + excess] for y in range(self.lines)}
        self.buffer.clear()
        self.buffer.update(rows)
        self.cursor.y -= excess
        self.cursor.x = min(self.cursor.x, self.columns)

    def _scroll(self, count: int) -> None:
        top, bottom = self.margins or (0, self.lines - 1)
        rows = {y - count: self.buffer.pop(y) for y in range(top, bottom + 1) if y in self.buffer}
        self.buffer.update({y: row for y, row in rows.items() if top <= y <= bottom})


class _Stream(pyte.Stream):
    escape = pyte.Stream.escape | {"7": "remember_cursor", "8": "recall_cursor"}
    csi = pyte.Stream.csi | {
        "S": "scroll_up",
        "T": "scroll_down",
        "Z": "back_tab",
        "b": "repeat",
        "s": "remember_cursor",
        "u": "recall_cursor",
    }


def advance(state: bytes, steps: list[str | tuple[int, int]]) -> tuple[bytes, str]:
    """Return the new state and the screen's text.

    Args:
        state: What the last call returned, or nothing for a blank screen.
        steps: Output, and changes of size as (rows, columns).
    """
    screen: _Screen = pickle.loads(zlib.decompress(state)) if state else _Screen(80, 24)
    stream = _Stream(screen)
    stream.use_utf8 = False  # or pyte ignores the switch to line-drawing characters
    for step in steps:
        if isinstance(step, tuple):
            screen.change_size(*step)
            continue
        text = screen.unfinished + step
        whole = escapes.finished(text)
        screen.unfinished = text[len(whole) :]
        for index, part in enumerate(escapes.SEQUENCE.split(whole)):
            if index % 2 == 0 or _UNDERSTOOD.fullmatch(part):
                with suppress(Exception):  # a terminal ignores a sequence with the wrong arguments
                    stream.feed(part)
    return zlib.compress(pickle.dumps(screen), 1), screen.text()
