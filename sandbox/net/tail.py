"""The end of a program's stderr or console, kept to explain why the program failed."""


class Tail:
    """The last bytes of some output."""

    def __init__(self, max_bytes: int = 2000) -> None:
        self.data = b""
        self._max_bytes = max_bytes

    def add(self, data: bytes) -> None:
        self.data = (self.data + data)[-self._max_bytes :]

    async def text(self) -> str:
        """Async so that it can be a `Place.startup_error`."""
        return self.data.decode(errors="replace").strip()
