"""Showing HTML as text and pictures."""

from __future__ import annotations

import binascii
import re
import tempfile
from contextlib import suppress
from html.parser import HTMLParser

from ..output import notes, remark

_BLOCKS = {"p", "div", "br", "hr", "tr", "li", "pre", "table", "caption", "dt", "dd", "summary"}
_BLOCKS |= {f"h{level}" for level in range(1, 7)}
_MAX_REPEATED_CHARS = 300
_MAX_COLSPAN = 1000  # as in browsers
_HIDDEN = {"script", "style", "svg", "audio", "video"}
_NEEDS_BROWSER = {"script", "svg", "audio", "video", "iframe", "canvas", "embed", "object"}


def save(content: bytes, suffix: str) -> str:
    """Write what can't be shown to a new temporary file, and return its path."""
    with tempfile.NamedTemporaryFile(prefix="display-", suffix=suffix, delete=False) as file:
        file.write(content)
    return file.name


def show_html(html: str) -> str:
    """Send the pictures that are embedded in HTML, and return its text."""
    reader = _Reader()
    reader.feed(html)
    reader.close()
    if reader.left_out:
        tags = ", ".join(f"<{tag}>" for tag in sorted(reader.left_out))
        path = save(html.encode(errors="replace"), ".html")
        remark(f"HTML with {tags} needs a browser. It is saved as {path}: serve it and open it.")
    lines = (line.rstrip() for line in "".join(reader.parts).split("\n"))
    return "\n".join(filter(None, lines))


def _span(value: str | None) -> int:
    return max(int(value), 1) if value and value.isdecimal() else 1


class _Reader(HTMLParser):
    """Collects text, with a line for each block and bars between a table's cells."""

    def __init__(self) -> None:
        super().__init__()
        self.parts = ["\n"]
        self.left_out: set[str] = set()
        self._hidden_by: str | None = None
        self._preformatted = False
        self._link: str | None = None
        self._column = 0
        #: By column, the cells that reach there from above or from the left: text, and rows to go.
        self._merged: dict[int, tuple[list[str], int]] = {}
        self._merging: list[str] = []  # the text of the open cell

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._hidden_by:
            return
        attributes = dict(attrs)
        if tag == "tr":
            self._end_row()
        if tag in _NEEDS_BROWSER:
            self.left_out.add(tag)
        if tag in _HIDDEN:
            self._hidden_by = tag
        elif tag in _BLOCKS:
            self.parts.append("\n- " if tag == "li" else "\n")
            self._preformatted |= tag == "pre"
        elif tag in ("td", "th"):
            self._repeat_merged()
            self._add_cell("")
            height, width = (_span(attributes.get(name)) for name in ("rowspan", "colspan"))
            self._merging = []
            if height > 1:
                self._merged[self._column] = self._merging, height - 1
            self._column += 1
            for column in range(self._column, self._column + min(width, _MAX_COLSPAN) - 1):
                self._merged[column] = [], height  # blanks, which keep later cells in place
        elif tag == "a":
            self._link = attributes.get("href")
        elif tag == "img":
            self._show_image(attributes.get("src") or "")

    def handle_endtag(self, tag: str) -> None:
        if tag in ("tr", "table"):
            self._end_row()
        if tag in ("thead", "tbody", "table"):
            self._merged.clear()
        if tag == self._hidden_by:
            self._hidden_by = None
        elif tag in _BLOCKS:
            self.parts.append("\n")
            self._preformatted &= tag != "pre"
        elif tag == "a" and self._link and not self._link.startswith(("#", "data:")):
            self.parts.append(f" ({self._link})")

    def handle_data(self, data: str) -> None:
        if not self._preformatted:
            data = re.sub(r"\s+", " ", data)
            data = data.lstrip() if self.parts[-1][-1].isspace() else data
        if data and not self._hidden_by:
            self.parts.append(data)
            self._merging.append(data)

    def _add_cell(self, text: str) -> None:
        self.parts.append(("| " if self.parts[-1][-1].isspace() else " | ") + text)

    def _repeat_merged(self) -> None:
        """Add the cells that reach here from above or from the left."""
        while merged := self._merged.pop(self._column, None):
            text, rows = merged
            self._add_cell("".join(text).strip()[:_MAX_REPEATED_CHARS])
            if rows > 1:
                self._merged[self._column] = text, rows - 1
            self._column += 1

    def _end_row(self) -> None:
        if self._column:
            self._repeat_merged()
        self._column, self._merging = 0, []

    def _show_image(self, source: str) -> None:
        if embedded := re.match(r"data:image/(png|jpe?g|gif|webp);base64,", source):
            with suppress(ValueError):
                return notes.send(b"image", binascii.a2b_base64(source[embedded.end() :]))
        if source.startswith("data:"):
            self.left_out.add("img")
        elif source:
            remark(f"The image at {source} isn't fetched. Display its file, with Image(path).")
        return None
