"""Where sessions get their boxes."""

import importlib
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio

from sandbox.background import Background, open_background
from sandbox.boxes.bootstrap import supervisor_bundle
from sandbox.boxes.box import Box
from sandbox.boxes.egress import Egress
from sandbox.boxes.providers.base import Provider
from sandbox.boxes.providers.confinement import HostLimits
from sandbox.boxes.running import RunningBox
from sandbox.boxes.spares import Spares
from sandbox.config import ConfigFile
from sandbox.context import current_session_id
from sandbox.options import check_options
from sandbox.readiness import Readiness
from schemas.errors import ConfigError, ToolError, Unavailable

logger = logging.getLogger(__name__)

PROVIDERS = ("bubblewrap", "docker", "ssh", "qemu", "kubernetes", "none")
#: What `auto` tries. It never falls back to running unconfined.
_AUTO = ("bubblewrap", "docker")


class Boxes:
    provider: Provider  # set once `readiness` has settled well
    _background: Background

    def __init__(self, file: ConfigFile) -> None:
        config = file.config.box
        for name in (config.provider, *config.providers):
            if name not in PROVIDERS and (name != "auto" or name in config.providers):
                raise file.mistake(
                    ("box", "provider" if name == config.provider else "providers"),
                    f"{name!r} is no provider. Choose from auto, {', '.join(PROVIDERS)}",
                )
        try:
            self.egress = Egress(config.network)
        except ConfigError as error:
            raise file.mistake(("box", "network"), str(error)) from None
        self.readiness = Readiness("box")
        self.spares = Spares()
        self.host_limits = HostLimits(config.limits)
        self._file = file
        self._candidates = _AUTO if config.provider == "auto" else (config.provider,)
        # Made now, so that a mistake in their settings stops the start.
        self._providers = {
            name: self._make_provider(name) for name in (self._candidates[0], *config.providers)
        }

    def new_box(self) -> Box:
        return Box(self._obtain, self.egress)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with open_background() as self._background:
                self._background.keep_running(self.host_limits.guard_memory)
                self._background.start(self.readiness.settle, self._choose_provider)
                yield
        finally:
            with anyio.CancelScope(shield=True):
                for provider in self._providers.values():
                    await provider.aclose()
                await self.host_limits.aclose()

    async def _obtain(self, options: dict[str, Any]) -> RunningBox:
        await self.readiness.wait()
        spare = None if options else await self.spares.take(self.provider)
        box = spare or self._start(self.provider, options)
        box.session_id = current_session_id.get()
        return box

    def _start(self, provider: Provider, options: dict[str, Any]) -> RunningBox:
        checked = check_options("box", provider.Options, options)
        return RunningBox(provider, checked, self.egress, self._background)

    async def _choose_provider(self) -> None:
        await anyio.to_thread.run_sync(supervisor_bundle)
        problems = []
        for name in self._candidates:
            try:
                if name not in self._providers:
                    self._providers[name] = await anyio.to_thread.run_sync(
                        self._make_provider, name
                    )
                await self._try_out(self._providers[name])
            except (ToolError, ConfigError) as error:
                problems.append(f"{name}: {error}")
                continue
            self.provider = self._providers[name]
            logger.info("Boxes come from %s", "; ".join([name, *self.provider.describe()]))
            make = partial(self._start, self.provider, {})
            self._background.keep_running(self.spares.keep, self.provider, make)
            return
        raise Unavailable(" ".join(problems))

    async def _try_out(self, provider: Provider) -> None:
        await provider.prepare(self._background)
        if provider.try_at_start:
            trial = self._start(provider, {})
            await trial.wait_until_ready()
            await trial.destroy()

    def _make_provider(self, name: str) -> Provider:
        try:
            module = importlib.import_module(f"sandbox.boxes.providers.{name}")
        except ImportError as error:
            raise self._file.mistake(("box", "provider"), f"can't load {name}: {error}") from None
        provider_class: type[Provider] = module.PROVIDER
        provider = provider_class(name, self._file)
        provider.host_limits = self.host_limits
        return provider
