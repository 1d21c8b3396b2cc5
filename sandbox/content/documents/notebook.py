"""Jupyter notebooks: each cell's source, and what it showed."""

import base64
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from sandbox.content.documents import html
from sandbox.content.documents.document import Document, Options, join_parts
from sandbox.content.documents.plain import decode, decode_json
from schemas.errors import ToolError

_Text = str | list[str]
_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DATA_URL = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")
_DEFAULT_REPR = re.compile(r"<[^\n]*>")


class _Output(Struct):
    text: _Text = ""
    data: dict[str, Any] = {}
    ename: str = ""
    evalue: str = ""


class _Cell(Struct):
    cell_type: str
    source: _Text = ""
    outputs: tuple[_Output, ...] = ()
    attachments: dict[str, dict[str, Any]] | None = None


class _Language(Struct):
    name: str = ""


class _Metadata(Struct):
    title: Any = ""
    language_info: _Language = msgspec.field(default_factory=_Language)


class _Notebook(Struct):
    cells: list[_Cell]
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def preload() -> None:
    html.preload()


def read(data: bytes, options: Options) -> Document:
    pictures: list[bytes] = []

    def shown(bundle: dict[str, Any]) -> str:
        """The best of the forms in which a value was saved."""
        if kind := next((kind for kind in _PICTURE_TYPES if kind in bundle), None):
            if options.for_search:
                return ""
            pictures.append(base64.b64decode(_joined(bundle[kind])) if options.pictures else b"")
            return f"[Picture {len(pictures)}]"
        plain = _joined(bundle.get("text/plain", ""))
        if markdown := bundle.get("text/markdown") or bundle.get("text/latex"):
            return _joined(markdown)
        if not plain or _DEFAULT_REPR.fullmatch(plain):
            if "text/html" in bundle and (
                page := html.read(_joined(bundle["text/html"]), options).text
            ):
                return page
            if others := sorted(bundle.keys() - {"text/plain"}):
                return f"[Output that can't be shown as text: {', '.join(others)}]"
        return _fenced(plain, "output")

    def blocks(cell: _Cell, language: str) -> Iterator[str]:
        source = _joined(cell.source)
        is_markdown = cell.cell_type == "markdown"
        yield _DATA_URL.sub("", source).strip() if is_markdown else _fenced(source, language)
        yield from map(shown, (cell.attachments or {}).values())
        for output in cell.outputs:
            error = output.ename and f"{output.ename}: {output.evalue}"
            yield (
                shown(output.data)
                if output.data
                else _fenced(error or _joined(output.text), "output")
            )

    try:
        notebook = decode_json(data.decode() if data.isascii() else decode(data, None), _Notebook)
        language = notebook.metadata.language_info.name
        cells = ["\n\n".join(filter(None, blocks(cell, language))) for cell in notebook.cells]
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise ToolError(f"The file is not a notebook of format 4 ({error!s:.200}).") from None
    return Document(
        str(notebook.metadata.title or ""),
        join_parts(cells, "cell", options),
        pictures=tuple(pictures) if options.pictures else (),
        unit="cell" if options.for_search else None,
    )


def _joined(text: _Text) -> str:
    return (text if isinstance(text, str) else "".join(text)).replace("\r\n", "\n")


def _fenced(text: str, language: str) -> str:
    # Of a line that was redrawn, as a progress bar is, the last version counts.
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in _ESCAPE.sub("", text).split("\n"))
    text = "\n".join(lines).strip("\n")
    fence = "`" * max([2, *map(len, re.findall("`{3,}", text))]) + "`"
    return f"{fence}{language}\n{text}\n{fence}" if text.strip() else ""
