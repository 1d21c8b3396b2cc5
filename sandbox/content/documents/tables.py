"""Tables as Markdown, which has no merged cells: such a cell is repeated in each of its rows."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sandbox.content.documents.document import one_line

if TYPE_CHECKING:
    import anydoc

#: Of a longer cell only the start is repeated, or a sidebar would fill every row beside it.
MAX_REPEATED_CHARS = 300

_FENCED_OR_TABLE = re.compile(
    r"^[ >]*+(`{3,}+)(?s:.*?)(?:\n[ >]*+\1|\Z)|(?P<table>^.*\|\n[ >]*+\| --- .*(?:\n[ >]*+\|.*)*)",
    re.MULTILINE,
)
_BAR = re.compile(r"(?<!\\)\|")


class Merged(NamedTuple):
    """A cell that spans rows. Rows and columns count from 0."""

    row: int
    column: int
    height: int


def markdown_table(rows: Iterable[Sequence[str]]) -> str:
    """A table of the rows that aren't empty, with the first as its header."""
    filled = [row for row in rows if any(row)]
    if not filled:
        return ""
    filled.insert(1, ["---"] * len(filled[0]))
    lines = (" | ".join([cell.replace("|", "\\|") for cell in row]) for row in filled)
    return "\n".join(f"| {one_line(line)} |" for line in lines)


def repeated(text: str) -> str:
    """What stands for a merged cell in the rows below its first."""
    return text if len(text) <= MAX_REPEATED_CHARS else f"{text[:MAX_REPEATED_CHARS]}…"


def fill_down(rows: list[list[str]], merged: Iterable[Merged]) -> None:
    """Repeat each merged cell in those of its rows that hold anything else."""
    for top, column, height in merged:
        if 0 <= top < len(rows) and 0 <= column < len(rows[top]):
            text = repeated(rows[top][column])
            for row in rows[top + 1 : top + height]:
                if column < len(row) and any(row):
                    row[column] = text


def with_merged_cells(markdown: str, data: bytes, format: "anydoc.Format") -> str:
    """Fill in the merged cells that anydoc left blank in its Markdown of that file."""
    import anydoc

    tables = (found["table"] or "" for found in _FENCED_OR_TABLE.finditer(markdown))
    if "|  |" not in markdown or not any("|  |" in each.partition("\n")[2] for each in tables):
        return markdown
    document = anydoc.to_document(data, format)
    blocks = [*document.blocks, *(block for note in document.notes for block in note.blocks)]
    by_line_count = defaultdict[int, deque[anydoc.Table]](deque)
    for table in _tables(blocks):
        # A table that has no header is given an empty one.
        by_line_count[len(table.grid) + (1 if table.header_rows else 2)].append(table)

    def filled(found: re.Match[str]) -> str:
        lines = found[0].split("\n")
        if not found["table"] or not (candidates := by_line_count[len(lines)]):
            return found[0]
        table = candidates.popleft()
        numbers = [0] * bool(table.header_rows) + list(range(2, len(lines)))
        parts = [_BAR.split(lines[number]) for number in numbers]
        rows = [[cell.strip() for cell in each[1:-1]] for each in parts]
        fill_down(rows, _merged(table))
        for number, (indent, *_), row in zip(numbers, parts, rows, strict=True):
            lines[number] = f"{indent}| {' | '.join(row)} |"
        return "\n".join(lines)

    return _FENCED_OR_TABLE.sub(filled, markdown)


def _tables(blocks: list["anydoc.Block"]) -> Iterator["anydoc.Table"]:
    """Those that become tables of their own: one in another's cell is flattened to text."""
    for block in blocks:
        if (table := block.table) and table.kind == "data":
            yield table
        elif table:
            cells = (slot.cell for row in table.grid for slot in row)
            yield from _tables([inner for cell in cells if cell for inner in cell.blocks])
        elif items := block.list:
            yield from _tables([inner for item in items.items for inner in item.blocks])
        else:
            yield from _tables(block.blocks or [])


def _merged(table: "anydoc.Table") -> Iterator[Merged]:
    for y, row in enumerate(table.grid):
        for x, slot in enumerate(row):
            if (cell := slot.cell) and cell.row_span > 1:
                yield Merged(y, x, cell.row_span)
