"""Where sessions get their boxes."""

import importlib
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio

from sandbox.boxes.box import SessionBox
from sandbox.boxes.bundle import compile_ahead
from sandbox.boxes.checkpoints.box_files import BoxFiles, Origin
from sandbox.boxes.checkpoints.store import Store
from sandbox.boxes.instance import RunningBox
from sandbox.boxes.linux.host_limits import HostLimits
from sandbox.boxes.options import NO_OPTIONS, BoxOptions
from sandbox.boxes.providers.base import Provider
from sandbox.boxes.spares import Spares
from sandbox.concurrency.background import Background, open_background
from sandbox.concurrency.readiness import Readiness
from sandbox.config import ConfigFile
from sandbox.context import current_owner_key, current_session_id
from sandbox.net.egress import Egress
from sandbox.net.secrets.placeholders import Secrets
from sandbox.owner import Owner
from schemas.config import SecretsByName
from schemas.errors import ConfigError, InvalidParams, ToolError, Unavailable

logger = logging.getLogger(__name__)

PROVIDERS = ("bubblewrap", "docker", "ssh", "qemu", "kubernetes", "none")
#: What `auto` tries. It never falls back to running unconfined.
_AUTO = ("bubblewrap", "docker")
#: The options that a spare box can take up.
_LATE_OPTIONS = frozenset({"network", "env", "cwd"})
#: Those that need nothing of a provider. The supervisor refuses a user that it can't be.
_COMMON_OPTIONS = _LATE_OPTIONS | {"user"}


class BoxManager:
    """Chooses the provider, and gives each session a box: a spare one, or else a new one."""

    provider: Provider  # set once `readiness` has settled well
    _background: Background

    def __init__(self, file: ConfigFile) -> None:
        config = file.config.box
        for name in (config.provider, *config.providers):
            if name not in PROVIDERS and (name != "auto" or name in config.providers):
                raise file.error(
                    ("box", "provider" if name == config.provider else "providers"),
                    f"{name!r} is no provider. Choose from auto, {', '.join(PROVIDERS)}",
                )
        try:
            self.egress = Egress(config.network)
        except ConfigError as error:
            raise file.error(("box", "network"), str(error)) from None
        self._secrets = _read_secrets(file, Secrets(), ("box",), config.secrets)
        self._secrets_by_token = {
            name: _read_secrets(file, self._secrets, ("server", "tokens", name), token.secrets)
            for name, token in file.config.server.tokens.items()
        }
        self.readiness = Readiness("box")
        self.spares = Spares()
        self.host_limits = HostLimits(config.limits)
        self.store = Store(file.config.storage, self._chosen_provider)
        self._file = file
        self._candidates = _AUTO if config.provider == "auto" else (config.provider,)
        # Made now, so that a mistake in their settings stops the start.
        self._providers = {
            name: self._make_provider(name) for name in (self._candidates[0], *config.providers)
        }

    def new_box(self, owner: Owner, options: BoxOptions = NO_OPTIONS) -> SessionBox:
        box = SessionBox(self._obtain, self.egress.for_session(), owner, options)
        box.secrets = self._secrets_by_token.get(owner.token, self._secrets)
        return box

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with open_background() as self._background:
                self._background.keep_running(self.host_limits.guard_memory)
                self._background.start(self.readiness.settle, self._choose_provider)
                self.store.start(self._background)
                yield
        finally:
            with anyio.CancelScope(shield=True):
                await self.store.aclose()
                for provider in self._providers.values():
                    await provider.aclose()
                await self.host_limits.aclose()

    async def _chosen_provider(self) -> Provider:
        await self.readiness.wait()
        return self.provider

    async def _obtain(self, session_box: SessionBox, options: BoxOptions) -> RunningBox:
        provider = await self._chosen_provider()
        origin = (session_box.owner, session_box.origin) if session_box.origin else None
        chosen = options.chosen.keys()
        if refused := chosen - _COMMON_OPTIONS - provider.supported_options:
            raise InvalidParams(
                f"Boxes from the {provider.name} provider have no option `{min(refused)}`."
            )
        spare = None if origin or chosen - _LATE_OPTIONS else await self.spares.take(provider)
        if spare:
            await spare.adapt(options, session_box.secrets)
        current_owner_key.set(session_box.owner.key)
        box = spare or self._start(provider, options, origin)
        box.session_id, box.egress = current_session_id.get(), session_box.egress
        box.secrets = session_box.secrets
        return box

    def _start(
        self,
        provider: Provider,
        options: BoxOptions = NO_OPTIONS,
        origin: tuple[Owner, Origin] | None = None,
    ) -> RunningBox:
        files = BoxFiles(self.store, origin)
        return RunningBox(provider, options, files, self.egress, self._background)

    async def _choose_provider(self) -> None:
        await anyio.to_thread.run_sync(compile_ahead)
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
            make = partial(self._start, self.provider)
            self._background.keep_running(self.spares.keep, self.provider, make)
            return
        raise Unavailable(" ".join(problems))

    async def _try_out(self, provider: Provider) -> None:
        await provider.prepare(self._background)
        if provider.try_at_start:
            trial = self._start(provider)
            await trial.wait_until_ready()
            await trial.destroy()

    def _make_provider(self, name: str) -> Provider:
        try:
            module = importlib.import_module(f"sandbox.boxes.providers.{name}")
        except ImportError as error:
            raise self._file.error(("box", "provider"), f"can't load {name}: {error}") from None
        provider_class: type[Provider] = module.PROVIDER
        provider = provider_class(name, self._file)
        provider.host_limits = self.host_limits
        return provider


def _read_secrets(
    file: ConfigFile, earlier: Secrets, where: tuple[str, ...], secrets: SecretsByName
) -> Secrets:
    try:
        return earlier.plus(secrets)
    except InvalidParams as error:
        raise file.error((*where, "secrets"), str(error)) from None
