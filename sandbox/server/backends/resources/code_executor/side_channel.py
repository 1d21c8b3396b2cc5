"""The side channel: the pipe on which an interpreter sends values, errors and images.

Each is a *note*: a line `@KIND`, lines of base64, and a line `.`. The format has no lengths, as an
interrupt can cut a write short: a note without its last line is dropped when the next begins. User
code can write to the pipe too, so nothing on it is trusted.

An `image` holds a file. A `value` holds one text, and an `error` three with NULs between: its name,
message and traceback. Each text follows the count of characters cut from its middle, and a space.
"""

import binascii

MAX_NOTE_BYTES = 32 * 2**20
_LONGEST_LINE = 128 * 1024


class NoteParser:
    """An incremental parser of the side channel. It does no I/O."""

    def __init__(self) -> None:
        #: Whether a note was left out for its size.
        self.overflowed = False
        self._line = b""
        self._kind: bytes | None = None
        self._content = bytearray()

    def feed(self, data: bytes) -> list[tuple[bytes, bytes]]:
        """Return each (kind, content) that is now complete."""
        *lines, rest = (self._line + data).split(b"\n")
        self._line = rest[:_LONGEST_LINE]
        notes = []
        for line in filter(None, lines):
            if line.startswith(b"@"):
                self._kind, self._content = line[1:], bytearray()
            elif self._kind is None:
                continue
            elif line == b".":
                notes.append((self._kind, bytes(self._content)))
                self._discard()
            else:
                self._add(line)
        return notes

    def _add(self, line: bytes) -> None:
        try:
            self._content += binascii.a2b_base64(line)
        except binascii.Error:
            self._discard()
        if len(self._content) > MAX_NOTE_BYTES:
            self.overflowed = True
            self._discard()

    def _discard(self) -> None:
        self._kind, self._content = None, bytearray()
