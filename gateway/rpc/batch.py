"""Gathering a batch's responses into its one frame."""

from gateway.rpc import jsonrpc
from schemas.errors import OverLimit
from schemas.rpc import Id

_NO_ROOM = OverLimit(
    "The call ran, but its response doesn't fit the batch's frame. "
    "Send it alone, or connect with ?max_frame=BYTES."
)


class Batch:
    """Room for an error is set aside for each member, so every one of them gets an answer."""

    def __init__(self, ids: list[Id], max_frame: int) -> None:
        #: The bytes of the responses that wait for the rest.
        self.size = 0
        self._awaited = len(ids)
        self._responses: list[bytes] = []
        self._room = max_frame - 2 - sum(len(jsonrpc.failure(id, _NO_ROOM)) + 1 for id in ids)
        if self._room < 0:
            raise OverLimit("The batch's ids alone would overflow a frame. Send fewer requests.")

    def add(self, id: Id, response: bytes) -> bytes | None:
        """Take one response. With the last of them, return the frame."""
        fallback = jsonrpc.failure(id, _NO_ROOM)
        if len(response) - len(fallback) > self._room:
            response = fallback
        self._room -= len(response) - len(fallback)
        self._responses.append(response)
        if len(self._responses) < self._awaited:
            self.size += len(response)
            return None
        responses, self._responses, self.size = self._responses, [], 0
        return b"[%s]" % b",".join(responses)
