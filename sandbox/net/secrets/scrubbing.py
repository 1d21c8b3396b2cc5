"""Blanking secrets out of what a server sends back."""

import base64
import json
from collections.abc import Iterable, Iterator
from urllib.parse import quote_from_bytes


class Scrubber:
    """Overwrites some texts with as many asterisks, so that every length stays true.

    Args:
        secrets: The spellings of each secret. One is looked for only in what the earlier ones have
            left, so a session's own, which come last, can neither break up nor probe another's.
    """

    def __init__(self, secrets: Iterable[Iterable[bytes]]) -> None:
        # Longest first, as one spelling may contain another.
        self._secrets = [sorted(set(texts), key=len, reverse=True) for texts in secrets]
        self._held = [b""] * len(self._secrets)
        self.longest = max(len(texts[0]) for texts in self._secrets)

    def scrub(self, data: bytes) -> bytes:
        """Scrub something whole, such as a header."""
        for texts in self._secrets:
            data = _blank(texts, data)
        return data

    def feed(self, piece: bytes, *, is_last: bool = False) -> bytes:
        """Scrub the next piece of a stream. The end of an unfinished line waits for more.

        How much waits doesn't depend on whether it looks like a secret, or delays would tell that.
        """
        for index, texts in enumerate(self._secrets):
            data = _blank(texts, self._held[index] + piece)
            ready = max(data.rfind(b"\n") + 1, len(data) - (0 if is_last else len(texts[0]) - 1))
            piece, self._held[index] = data[:ready], data[ready:]
        return piece


def _blank(texts: list[bytes], data: bytes) -> bytes:
    for text in texts:
        data = data.replace(text, b"*" * len(text))
    return data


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
