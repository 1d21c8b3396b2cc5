"""Blanking secrets out of what a server sends back."""

import base64
import json
from collections.abc import Iterable, Iterator
from urllib.parse import quote_from_bytes


class Scrubber:
    """Overwrites some texts with as many asterisks, so that every length stays true."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        self._texts = sorted(set(texts), key=len, reverse=True)  # as one may contain another
        self._held = b""

    def scrub(self, data: bytes) -> bytes:
        for text in self._texts:
            data = data.replace(text, b"*" * len(text))
        return data

    def feed(self, piece: bytes) -> bytes:
        """Scrub the next piece of a stream. An unfinished line's end waits for more, or `finish`.

        How much waits doesn't depend on whether it looks like a secret, or delays would tell that.
        """
        data = self.scrub(self._held + piece)
        ready = max(data.rfind(b"\n") + 1, len(data) - len(self._texts[0]) + 1)
        self._held = data[ready:]
        return data[:ready]

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return held


def spellings(value: bytes) -> Iterator[bytes]:
    """The ways in which servers commonly quote a value: as it is, in JSON, in a URL, in base64."""
    yield value
    in_json = json.dumps(value.decode())[1:-1].encode()
    yield from (in_json, in_json.replace(b"/", b"\\/"))
    yield from (quote_from_bytes(value, safe).encode() for safe in ("", "/"))
    for offset in range(3):
        # Only the characters that depend on nothing before or after the value
        first, end = -(-offset * 4 // 3), (offset + len(value)) * 4 // 3
        yield base64.b64encode(bytes(offset) + value)[first:end]
