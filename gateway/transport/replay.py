"""The frames that a lingering session keeps, to send again after a lost connection. No I/O."""

from collections import deque


def cost(frame: bytes) -> int:
    """Return the memory that keeping a frame takes, with Python's overhead."""
    return len(frame) + 64


class ReplayBuffer:
    """A session's newest outgoing frames, numbered from 0.

    A frame is kept until the client confirms it. A browser answers pings before its page has seen
    the frames, so a quarter of the capacity goes to keeping the newest confirmed frames too.
    """

    def __init__(self, capacity: int) -> None:
        #: Asking for confirmation after this many bytes keeps the buffer from filling.
        self.confirm_every = capacity // 4
        self._max_confirmed = capacity // 4
        self._max_unconfirmed = capacity - self._max_confirmed
        self._frames: deque[bytes] = deque()
        self._first = 0  # the number of the oldest frame kept
        self._unconfirmed_bytes = 0

    @property
    def end(self) -> int:
        """The number that the next frame will have."""
        return self._first + len(self._frames)

    @property
    def is_full(self) -> bool:
        return self._unconfirmed_bytes >= self._max_unconfirmed

    def __getitem__(self, number: int) -> bytes:
        return self._frames[number - self._first]

    def append(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._unconfirmed_bytes += cost(frame)

    def can_resume_from(self, received: int) -> bool:
        """Whether a client that has this many frames can be sent all the rest."""
        return self._first <= received <= self.end

    def confirm(self, received: int) -> None:
        """Note that the client has exactly this many frames, and forget the oldest of them."""
        costs = [*map(cost, self._frames)]
        confirmed = received - self._first
        self._unconfirmed_bytes = sum(costs[confirmed:])
        surplus = sum(costs[:confirmed]) - self._max_confirmed
        while surplus > 0:
            surplus -= cost(self._frames.popleft())
            self._first += 1
