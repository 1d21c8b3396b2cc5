"""A backend as the whole gateway sees it: warming up, ready or unavailable."""

import inspect
import logging
from functools import partial
from typing import Any

import anyio

from sandbox.concurrency.background import Background, is_failure
from sandbox.concurrency.readiness import Readiness
from sandbox.server.backends.base import Backend

logger = logging.getLogger(__name__)


class BackendHost:
    """Runs one backend's hooks."""

    def __init__(self, name: str, backend: Backend, problem: str | None = None) -> None:
        self.name = name
        self.backend = backend
        self.readiness = Readiness(name, problem)
        self.stateful = self.overrides("initialize") or self.overrides("cleanup")
        self._initialize_takes = set(inspect.signature(backend.initialize).parameters)

    def overrides(self, hook: str) -> bool:
        return getattr(type(self.backend), hook) is not getattr(Backend, hook)

    async def call_hook(self, hook: str, *args: object, **offered: object) -> Any:
        """Run a hook if the class has it, and give `initialize` what it declares of `offered`."""
        if not self.overrides(hook):
            return None
        method = getattr(self.backend, hook)
        wanted = {name: offered[name] for name in offered if name in self._initialize_takes}
        call = partial(method, *args, **wanted)
        try:
            if inspect.iscoroutinefunction(method):
                return await call()
            result = await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
            return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            if is_failure(error) and not isinstance(error, Exception):
                raise RuntimeError(f"{hook} raised {error!r}") from error
            raise

    async def warm_up(self, background: Background) -> None:
        self.backend.background = background
        await self.readiness.settle(partial(self.call_hook, "warmup"))

    async def finish(self, hook: str, *args: object, timeout: float) -> None:
        """Run `cleanup` or `shutdown`, whose failure or delay must not stop the others."""
        with anyio.move_on_after(timeout, shield=True) as deadline:
            try:
                await self.call_hook(hook, *args)
            except Exception:
                logger.exception("The %s of %s failed", hook, self.name)
        if deadline.cancelled_caught:
            logger.error(
                "The %s of %s was cancelled after %g s (server.cleanup_timeout)",
                *(hook, self.name, timeout),
            )
