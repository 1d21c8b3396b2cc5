"""A backend as the whole gateway sees it: warming up, ready or unavailable."""

import inspect
import logging
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, get_type_hints

import anyio

from sandbox.concurrency.background import Background, is_failure
from sandbox.concurrency.readiness import Readiness
from sandbox.server.backends.base import Backend
from sandbox.server.core.decorators import ToolMark, marked_methods
from sandbox.server.core.registry import RegisteredTool, Registry
from sandbox.server.core.tool import Tool, takes_config
from schemas.errors import ConfigError

logger = logging.getLogger(__name__)

_HOOKS = ("warmup", "initialize", "checkpoint", "restore", "cleanup", "shutdown")


class BackendHost:
    """The gateway's side of one backend: it registers the tools and runs the hooks."""

    def __init__(
        self, name: str, backend: Backend, registry: Registry, problem: str | None
    ) -> None:
        self.name = name
        self.backend = backend
        self.readiness = Readiness(name, problem)
        self._registry = registry
        #: The parameters of each hook that the class has.
        self._hooks = _find_hooks(backend)
        self.is_stateful = self.overrides("initialize") or self.overrides("cleanup")
        backend._backend_host = self

    def add_tool(
        self,
        mark: ToolMark,
        function: Callable[..., Any],
        input_schema: dict[str, Any] | None = None,
        description: str | None = None,
    ) -> None:
        if not mark.name.startswith(f"{self.name}:"):
            raise ConfigError(f"The tool {mark.name!r} must be named '{self.name}:ACTION'")
        # Neither an endless call nor a viewer's may keep the session's other calls waiting.
        concurrent = mark.concurrent or mark.traits.get("endless") or mark.traits.get("viewable")
        tool = Tool(
            mark.name,
            function,
            config=self.backend.config if takes_config(function) else None,
            ordered=self.is_stateful and not concurrent,
            input_schema=input_schema,
            description=description,
            **mark.traits,
        )
        self._registry.add(RegisteredTool(tool, self))

    def remove_tool(self, name: str) -> None:
        if name.startswith(f"{self.name}:"):
            self._registry.remove(name)

    def overrides(self, hook: str) -> bool:
        return hook in self._hooks

    async def call_hook(self, hook: str, *args: object, **offered: object) -> Any:
        """Run a hook if the class has it, and give it what it declares of `offered`."""
        if not self.overrides(hook):
            return None
        method = getattr(self.backend, hook)
        wanted = {name: offered[name] for name in offered if name in self._hooks[hook]}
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

    @cached_property
    def state_type(self) -> Any:
        """The annotation of the third parameter of `restore`."""
        state = list(self._hooks["restore"])[2]
        return get_type_hints(self.backend.restore, include_extras=True).get(state, Any)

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


def _find_hooks(backend: Backend) -> dict[str, Mapping[str, inspect.Parameter]]:
    """A tool or a value that happens to have a hook's name is no hook."""
    tools = marked_methods(type(backend))
    return {
        hook: inspect.signature(getattr(backend, hook)).parameters
        for hook in _HOOKS
        if getattr(type(backend), hook) is not getattr(Backend, hook)
        and hook not in tools
        and callable(getattr(backend, hook))
    }
