"""What an interpreter says beside its output. The code that it runs can write anything here.

A note is a line `@KIND`, lines of base64, and a line `.`. One that an interrupt cuts short never
gets its last line, and is forgotten when the next begins. An `image` holds a file. A `value`
holds one text, and an `error` three with NULs between: its name, message and traceback. Each text
follows the number of characters that were cut from its middle, and a space.
"""

import binascii

MAX_NOTE_BYTES = 32 * 2**20
_LONGEST_LINE = 128 * 1024


class NoteParser:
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
                self._forget()
            else:
                self._add(line)
        return notes

    def _add(self, line: bytes) -> None:
        try:
            self._content += binascii.a2b_base64(line)
        except binascii.Error:
            self._forget()
        if len(self._content) > MAX_NOTE_BYTES:
            self.overflowed = True
            self._forget()

    def _forget(self) -> None:
        self._kind, self._content = None, bytearray()
