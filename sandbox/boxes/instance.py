"""The life of one box: a place is made, set up, used and destroyed, all in one task."""

import logging
import posixpath
from typing import Self

import anyio
from anyio.abc import TaskGroup

from sandbox.boxes.checkpoints.box_files import BoxFiles
from sandbox.boxes.environment import DEFAULT_ENV
from sandbox.boxes.errors import BoxLost
from sandbox.boxes.link import Link
from sandbox.boxes.network.outgoing import Outgoing
from sandbox.boxes.options import BoxOptions
from sandbox.boxes.providers.base import Place, Provider
from sandbox.boxes.supervisor import seccomp, setup
from sandbox.concurrency.background import Background
from sandbox.context import current_session_id
from sandbox.net.egress import Egress
from sandbox.net.secrets.placeholders import Secrets
from schemas.errors import InvalidParams, NotPermitted, ToolError, Unavailable

logger = logging.getLogger(__name__)

#: Seconds for a supervisor to answer, once its provider has made the place.
START_TIMEOUT = 60


class RunningBox:
    """A box that a provider is making or has made, and the task that holds it open."""

    # These are set once it is ready.
    place: Place
    link: Link
    #: Where programs and relative paths start.
    cwd: str

    def __init__(
        self,
        provider: Provider,
        options: BoxOptions,
        files: BoxFiles,
        egress: Egress,
        background: Background,
    ) -> None:
        self.ready = False
        #: For the log. A spare was started by no session.
        self.session_id: str | None = None
        self.files = files
        self._provider = provider
        #: The session that takes a spare replaces this with its own.
        self.egress = egress
        #: The session's, set before the box has been set up.
        self.secrets = Secrets()
        self.outgoing = Outgoing(lambda: self.egress)
        self._failure: Exception = BoxLost("it was destroyed")
        self._settled = anyio.Event()
        self._task = background.start(self._live, options)

    async def wait_until_ready(self) -> Self:
        if not self.ready:
            await self._settled.wait()
        if not self.ready:
            raise self._failure
        return self

    async def adapt(self, options: BoxOptions, secrets: Secrets) -> None:
        """Give a spare box a session's `cwd`, `env` and secrets. A failure destroys it."""
        try:
            if options.cwd or options.env:
                self.cwd = _enter(self.cwd, options.cwd)
                await self.link.call(setup.enter, self.cwd, options.env or {})
            await self.outgoing.use_secrets(secrets, self.link)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        """Destroy it without waiting."""
        self._task.cancel()

    async def destroy(self) -> None:
        self.discard()
        await self._task.wait()

    async def _live(self, options: BoxOptions) -> None:
        try:
            async with self.files.open(self._provider, options) as self.place:
                limits = self.place.limits
                self.link = Link(
                    self.place.stream,
                    lambda: limits.eviction,
                    limits.explain,
                    loaded=self.place.loaded,
                )
                self.place.link = self.link
                if limits.checked_disk:
                    limits.checked_disk.link = self.link
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._serve, options, tasks)
                    await self.link.run()
                    tasks.cancel_scope.cancel()
                if self.ready:
                    current_session_id.set(self.session_id)
                    logger.warning("A box was lost: %s", self.link.loss)
                elif words := await self.place.startup_error():
                    self._failure = Unavailable(f"The box could not start: {words}")
        except Exception as error:
            if self.ready:
                raise
            self._failure = error
        finally:
            self._settled.set()

    async def _serve(self, options: BoxOptions, tasks: TaskGroup) -> None:
        background = Background(tasks)
        captured = self.outgoing.start_capture(self.place.capture, background)
        try:
            with anyio.fail_after(START_TIMEOUT):
                await self._set_up(options)
            await self.files.fill()  # which takes as long as the files need
            with anyio.fail_after(START_TIMEOUT):
                await self.outgoing.use_secrets(self.secrets, self.link)
                await captured.wait()
        except (ToolError, TimeoutError) as error:
            cause = error.cause if isinstance(error, BoxLost) else str(error)
            kind = type(error) if isinstance(error, InvalidParams | NotPermitted) else Unavailable
            self._failure = kind(f"The box could not start: {cause or 'it never answered'}")
            tasks.cancel_scope.cancel()
            return
        self.ready = True
        self._settled.set()
        if self.place.monitor:
            background.start(self.place.monitor)
        await self.outgoing.serve_proxy(self.link, background)

    async def _set_up(self, options: BoxOptions) -> None:
        place, config = self.place, self._provider.config
        self.cwd = _enter(config.cwd or place.cwd or place.workspace, options.cwd)
        self.link.magic = await self.link.call(
            setup.setup,
            workspace=self.cwd,
            user=options.user or place.user,
            home=place.home,
            scratch=place.scratch,
            files=place.files,
            fallbacks=place.fallbacks,
            default_env=DEFAULT_ENV | place.env,
            env=config.env | (options.env or {}),
        )
        if place.seccomp_filter:
            await self.link.call(seccomp.load, place.seccomp_filter)


def _enter(directory: str, path: str | None) -> str:
    return posixpath.normpath(posixpath.join(directory, path or "."))
