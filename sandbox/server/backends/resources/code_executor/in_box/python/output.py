"""A cell's rich output: values, errors and images, written to the side channel.

The gateway's `side_channel` module has the format.
"""

from __future__ import annotations

import _thread
import os

from .imports import import_stdlib

NOTES = 5
LONGEST_TEXT = 200_000
_NOTE_LINE_BYTES = 48 * 1024


class Notes:
    """Sends values, errors and images to the gateway."""

    def __init__(self) -> None:
        #: The process that is running a cell. Its forks, and threads between cells, send nothing.
        self.cell_pid: int | None = None
        self._lock = _thread.allocate_lock()

    def send(self, kind: bytes, content: bytes) -> None:
        if self.cell_pid != os.getpid():
            return
        encode = import_stdlib("binascii").b2a_base64
        starts = range(0, len(content), _NOTE_LINE_BYTES)
        lines = b"".join(encode(content[start : start + _NOTE_LINE_BYTES]) for start in starts)
        rest = memoryview(b"\n@%s\n%s.\n" % (kind, lines))
        with self._lock:
            while rest:
                rest = rest[os.write(NOTES, rest) :]

    def send_texts(self, kind: bytes, *texts: str) -> None:
        half, fields = LONGEST_TEXT // 2, []
        for text in texts:
            omitted = max(0, len(text) - LONGEST_TEXT)
            kept = text[:half] + text[-half:] if omitted else text
            fields.append(f"{omitted} " + kept.replace("\0", "\\x00"))
        self.send(kind, "\0".join(fields).encode(errors="backslashreplace"))


notes = Notes()


def remark(text: str) -> None:
    """Tell the reader something on stderr, in brackets to set it apart from the code's output."""
    os.write(2, f"[{text}]\n".encode(errors="backslashreplace"))
