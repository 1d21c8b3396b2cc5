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


class _Reader(HTMLParser):
    """Collects text, with a line for each block and bars between a table's cells."""

    def __init__(self) -> None:
        super().__init__()
        self.parts = ["\n"]
        self.left_out: set[str] = set()
        self._hidden_by: str | None = None
        self._preformatted = False
        self._link: str | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._hidden_by:
            return
        attributes = dict(attrs)
        if tag in _NEEDS_BROWSER:
            self.left_out.add(tag)
        if tag in _HIDDEN:
            self._hidden_by = tag
        elif tag in _BLOCKS:
            self.parts.append("\n- " if tag == "li" else "\n")
            self._preformatted |= tag == "pre"
        elif tag in ("td", "th"):
            self.parts.append("| " if self.parts[-1][-1].isspace() else " | ")
        elif tag == "a":
            self._link = attributes.get("href")
        elif tag == "img":
            self._show_image(attributes.get("src") or "")

    def handle_endtag(self, tag: str) -> None:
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

    def _show_image(self, source: str) -> None:
        if embedded := re.match(r"data:image/(png|jpe?g|gif|webp);base64,", source):
            with suppress(ValueError):
                return notes.send(b"image", binascii.a2b_base64(source[embedded.end() :]))
        if source.startswith("data:"):
            self.left_out.add("img")
        elif source:
            remark(f"The image at {source} isn't fetched. Display its file, with Image(path).")
        return None
