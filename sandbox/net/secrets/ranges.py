"""Byte ranges. A part of a secret can't be recognised, so more is fetched, scrubbed and cut off."""

import re
from http import HTTPStatus

import h11

from sandbox.net.egress.messages import Headers, Response
from schemas.errors import ToolError

_ASKED = re.compile(rb"bytes=(?!-$)([0-9]{0,18})-([0-9]{0,18})", re.I)
_GIVEN = re.compile(rb"bytes ([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18}|\*)", re.I)
_NAMES = (b"range", b"x-ms-range")  # the second is Azure's
_ABOUT_THE_PART = (
    *(b"content-range", b"content-length", b"transfer-encoding"),
    *(b"content-md5", b"content-digest"),
)


class ByteRange:
    """The part of a response's body that a request asks for, which is usually all of it.

    Args:
        margin: The bytes to fetch on either side: the length of the longest text to be scrubbed.
    """

    def __init__(self, margin: int) -> None:
        self._margin = margin
        self._asked: tuple[int | None, int | None] | None = None
        #: What is still to be left out of the body, and then passed on. None is all the rest.
        self._skip = 0
        self._take: int | None = None

    def widen(self, headers: Headers) -> Headers:
        """Return the headers of a GET that asks for more. For several ranges, it asks for all."""
        widened = []
        for name, text in headers:
            if name.lower() in _NAMES and text.lower().startswith(b"bytes"):
                if not (match := _ASKED.fullmatch(text)):
                    continue
                first, last = (int(number) if number else None for number in match.groups())
                self._asked = first, last
                text = b"bytes=%s-%s" % (
                    b"" if first is None else b"%d" % max(first - self._margin, 0),
                    b"" if last is None else b"%d" % (last + self._margin),
                )
            widened.append((name, text))
        return widened

    def narrow(self, response: h11.Response, headers: Headers) -> Headers | Response:
        """Return the headers of a 206 for what was asked, or another answer. Raises ToolError."""
        received = dict(response.headers)
        given = _GIVEN.fullmatch(received.get(b"content-range", b""))
        if not given and b"byteranges" not in received.get(b"content-type", b"").lower():
            return headers  # such as a page of a database's rows
        if not given or not self._asked:
            raise ToolError("it sent other bytes than were asked for")
        (first, last), start, end = self._asked, int(given[1]), int(given[2])
        size = None if given[3] == b"*" else int(given[3])
        if first is None:  # `last` is how many bytes, from the end
            first, last = max(end + 1 - (last or 0), 0), end
        if size is not None and first >= size:
            whole = {"Content-Range": f"bytes */{size}"}
            return Response(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, headers=whole)
        safe_end = end if end + 1 == size else end - self._margin
        last = safe_end if last is None else min(last, safe_end)
        if first > last or start > max(first - self._margin, 0):
            raise ToolError("it sent other bytes than were asked for")
        self._skip, self._take = first - start, last + 1 - first
        return [
            *(header for header in headers if header[0].lower() not in _ABOUT_THE_PART),
            (b"Content-Range", b"bytes %d-%d/%s" % (first, last, given[3])),
            (b"Content-Length", b"%d" % self._take),
        ]

    def cut(self, piece: bytes) -> bytes:
        """Return what was asked for of the body's next piece."""
        if self._take is None:
            return piece
        wanted = piece[self._skip : self._skip + self._take]
        self._skip, self._take = max(self._skip - len(piece), 0), self._take - len(wanted)
        return wanted
