"""Whether something that warms up at start can be used yet, and if never, why."""

import logging
from collections.abc import Awaitable, Callable

import anyio

from schemas.errors import ConfigError, ToolError, Unavailable

logger = logging.getLogger(__name__)


class Readiness:
    """The state of one warm-up: pending until `settled`, and then ready or unavailable."""

    def __init__(self, name: str, problem: str | None = None) -> None:
        self.name = name
        #: The cause and the cure, once it is known to be unavailable.
        self.problem = problem
        #: Whether the warm-up began, and so may have left something to shut down.
        self.attempted = False
        self.settled = anyio.Event()

    async def settle(self, warm_up: Callable[[], Awaitable[object]]) -> None:
        try:
            if self.problem is None:
                self.attempted = True
                await warm_up()
        except (ToolError, ConfigError) as error:
            self.problem = str(error)
        except Exception as error:
            logger.exception("The warm-up of %s failed", self.name)
            self.problem = (
                f"its warm-up failed ({type(error).__name__}: {error}). "
                "See the gateway's log, mend the cause and start it again."
            )
        if self.problem:
            logger.warning("%s is unavailable: %s", self.name, self.problem)
        self.settled.set()

    async def wait(self) -> None:
        """Return once it can be used, or raise Unavailable."""
        if not self.settled.is_set():
            await self.settled.wait()
        if self.problem:
            raise Unavailable(f"{self.name} is unavailable: {self.problem}")
