"""Where sessions get their boxes."""

import importlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import anyio

from sandbox.boxes.box import Box, SessionBox
from sandbox.boxes.bundle import compile_ahead
from sandbox.boxes.checkpoints.box_files import BoxFiles, Origin
from sandbox.boxes.checkpoints.store import Store
from sandbox.boxes.instance import RunningBox
from sandbox.boxes.linux.host_limits import HostLimits
from sandbox.boxes.options import NO_OPTIONS, BoxOptions
from sandbox.boxes.providers.base import Provider
from sandbox.concurrency.background import Background, open_background
from sandbox.concurrency.notifier import Notifier
from sandbox.concurrency.readiness import Readiness
from sandbox.config import ConfigFile
from sandbox.context import current_owner_key, current_session_id
from sandbox.net.egress import Egress
from sandbox.net.secrets.placeholders import Secrets
from sandbox.owner import Owner
from schemas.config import SecretsByName
from schemas.errors import ConfigError, InvalidParams, ToolError, Unavailable

logger = logging.getLogger(__name__)

#: Making a box takes a core for a while, so the session that took one is served first.
_REFILL_DELAY = 0.02
_RETRY_DELAY = 10
_MADE_AT_ONCE = 4


class Spares:
    """Boxes that are made ahead, so that a session need not wait for one."""

    def __init__(self) -> None:
        #: Each is called with every new spare, before a session can take it.
        self.preparers: list[Callable[[Box], Awaitable[None]]] = []
        #: Each with its provider's fingerprint from just before it was made.
        self._ready: deque[tuple[RunningBox, object]] = deque()
        self._making = 0
        self._wanted = Notifier()

    def __len__(self) -> int:
        return len(self._ready)

    async def take(self, provider: Provider) -> RunningBox | None:
        """Return a spare that is as a new box would be, if there is one."""
        self._wanted.notify()
        while self._ready:
            # Taken first, or every session of a burst would check the same one.
            box, then = self._ready.popleft()
            with ExitStack() as undo:
                undo.callback(box.discard)
                if then == await provider.fingerprint() and box.link.loss is None:
                    undo.pop_all()
                    return box
        return None

    async def keep(self, provider: Provider, make: Callable[[], RunningBox]) -> None:
        """Keep as many boxes ready as `box.spares` says, until cancelled."""
        count = provider.config.spares
        if count is None:  # a gateway that never needs a box never has one
            count = provider.default_spares
            await self._wait_until_wanted()
        async with anyio.create_task_group() as makers:
            for _ in range(min(count, _MADE_AT_ONCE)):
                makers.start_soon(self._refill, count, provider, make)

    async def _wait_until_wanted(self) -> None:
        await self._wanted.wait()
        await anyio.sleep(_REFILL_DELAY)

    async def _refill(self, count: int, provider: Provider, make: Callable[[], RunningBox]) -> None:
        while True:
            while len(self._ready) + self._making >= count:
                await self._wait_until_wanted()
            self._making += 1
            fingerprint = await provider.fingerprint()
            box = make()
            try:
                await box.wait_until_ready()
                for prepare in self.preparers:
                    await prepare(Box(box.wait_until_ready, box.egress))
                self._ready.append((box, fingerprint))
            except Exception as error:  # a plugin's `prepare_box` may raise anything
                logger.warning("A spare box could not be made: %s", error)
                await box.destroy()
                await anyio.sleep(_RETRY_DELAY)
            finally:
                self._making -= 1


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
