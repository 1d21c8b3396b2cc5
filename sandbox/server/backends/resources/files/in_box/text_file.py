"""Files as text: what they are encoded in, and where their lines end."""

from __future__ import annotations

import codecs
import os

from sandbox.in_box import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    #: Where a block begins: the byte, the decoder's state, and a CR kept back from the last block.
    BlockStart = tuple[int, tuple[bytes, int], str]

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_IMAGE_SIGNATURES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_DOCUMENT_SIGNATURES = (b"%PDF-", b"{\\rtf", b"PK\3\4", b"\xd0\xcf\x11\xe0")
#: How much of a file says whether it is text. Git looks as far.
_HEAD_BYTES = 8000
_BLOCK_BYTES = 32 * 1024


class TextFile:
    """An open file, whose encoding is its byte order mark's, else the one given, else UTF-8."""

    def __init__(self, path: str, encoding: str | None = None) -> None:
        if encoding:
            "".encode(encoding)  # LookupError, unless it is an encoding of text
        self.file = open(files.open_regular(path), "rb", buffering=0)  # noqa: SIM115
        try:
            self._head = head = self.file.read(_HEAD_BYTES) or b""
        except OSError:
            self.file.close()
            raise
        self.status = os.fstat(self.file.fileno())
        self.size = self.status.st_size
        self.mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        self.encoding = _MARKS.get(self.mark) or codecs.lookup(encoding or "utf-8").name
        self.is_image = head.startswith(_IMAGE_SIGNATURES) or head[:4] + head[8:12] == b"RIFFWEBP"
        #: Whether it begins as a PDF, RTF or Office file does.
        self.is_document = head.startswith(_DOCUMENT_SIGNATURES)
        self.is_binary = not (self.mark or encoding) and b"\0" in head
        #: Whether a CR alone ends a line. Among LFs, as in a progress bar, it doesn't.
        self.ends_lines_with_cr = b"\r" in head and self._begins_with_cr_lines()
        #: Whether `blocks` has met bytes that make no character.
        self.is_garbled = False
        #: Of the block that `blocks` yielded last.
        self.block_start: BlockStart | None = None

    def __enter__(self) -> TextFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def body(self) -> bytes:
        """All that follows the mark."""
        return self._head[len(self.mark) :] + self.file.read()

    def blocks(self, start: BlockStart | None = None) -> Iterator[str]:
        """The text, in pieces that part no CRLF. Bytes that make no character become U+FFFD."""
        decoder = codecs.getincrementaldecoder(self.encoding)("replace")
        position, state, held = start or (len(self.mark), decoder.getstate(), "")
        decoder.setstate(state)
        self.file.seek(position)
        while True:
            self.block_start = (position, decoder.getstate(), held)
            data = self.file.read(_BLOCK_BYTES) or b""
            position += len(data)
            text = held + decoder.decode(data, not data)
            self.is_garbled |= "\ufffd" in text
            held = "\r" if data and text.endswith("\r") else ""
            if block := text[:-1] if held else text:
                yield block
            if not data:
                return

    def with_lf(self, text: str) -> str:
        """Text of the same length, in which every line ends with LF or CRLF."""
        if not self.ends_lines_with_cr:
            return text
        return "\r\n".join([part.replace("\r", "\n") for part in text.split("\r\n")])

    def _begins_with_cr_lines(self) -> bool:
        """A last LF doesn't count, as many a tool adds one."""
        text = self._head.decode(self.encoding, "replace").rstrip("\r\n")
        return "\r" in text and "\n" not in text
