"""`IdleConnection`, which keeps a preview's connection to its app for the next request."""

import asyncio

from sandbox.boxes.link import Channel

#: A server that takes one connection at a time keeps the box's own programs waiting this long.
_SECONDS = 0.25


class IdleConnection:
    """Holds at most one connection, and closes it unless it is taken soon."""

    def __init__(self) -> None:
        self._held: tuple[Channel, asyncio.TimerHandle] | None = None

    def keep(self, channel: Channel) -> None:
        self.close()
        self._held = channel, asyncio.get_running_loop().call_later(_SECONDS, self.close)

    def take(self) -> Channel | None:
        """Return the connection, unless the app has since closed it or sent something unasked."""
        if not self._held or not self._held[0].is_quiet:
            self.close()
            return None
        (channel, timer), self._held = self._held, None
        timer.cancel()
        return channel

    def close(self) -> None:
        if self._held:
            (channel, timer), self._held = self._held, None
            timer.cancel()
            channel.close()
