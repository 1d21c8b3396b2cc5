"""What the commands print: errors and tables."""

import os
import sys

#: The exit code when Towline failed, not the command that it ran. `docker run` uses the same.
FAILED = 125
_BROKEN_PIPE = 141


def print_error(message: object) -> None:
    print(f"towline: {message}", file=sys.stderr)


def discard_stdout() -> int:
    """Drop stdout once its reader is gone, as in `towline tools | head`. Return an exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return _BROKEN_PIPE


def print_table(rows: list[list[str]]) -> None:
    """Print aligned columns. Cells may be strangers' text, so control characters are dropped."""
    rows = [["".join(filter(str.isprintable, cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
