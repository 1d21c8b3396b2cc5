"""A session: one box, the resources that its calls have opened, and checkpoints of both."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import anyio
from msgspec.structs import replace

from sandbox.boxes.box import SessionBox
from sandbox.boxes.checkpoints import Checkpoint
from sandbox.boxes.options import NO_OPTIONS, BoxOptions, NetworkOptions, OpeningOptions
from sandbox.context import Emit, current_session_id
from sandbox.owner import Owner
from sandbox.server.core.backend_host import BackendHost
from sandbox.server.core.registry import RegisteredTool
from sandbox.server.core.resource import Resource
from sandbox.server.core.runtime import Runtime
from sandbox.server.core.saved_state import SavedResource, SavedSession
from sandbox.server.core.storage import SessionStorage
from schemas.errors import Cancelled, InvalidParams, NotPermitted, ToolError, Unavailable
from schemas.rpc import Params


class Session:
    """A box and the resources opened beside it. Each starts at first need, so a new one is free.

    Args:
        storage: Whoever gives it closes it, after the session's end.
        box_options: What was chosen for the box as the session opened.
        inherits_mounts: Whether a checkpoint brings its named mounts with it.
    """

    def __init__(
        self,
        runtime: Runtime,
        owner: Owner,
        storage: SessionStorage,
        box_options: BoxOptions = NO_OPTIONS,
        *,
        inherits_mounts: bool = True,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.owner = owner
        self.runtime = runtime
        self.storage = storage
        self.box = runtime.boxes.new_box(owner, _without_origin(box_options))
        self._resources: dict[str, Resource] = {}
        #: The `session_info` of API tools, by name.
        self._api_state: dict[str, dict[str, Any]] = {}
        self._chosen = box_options
        self._inherits_mounts = inherits_mounts
        #: Whether a checkpoint or a workspace has been chosen, and has yet to be looked up.
        self._must_load = any(_origin(box_options))
        #: Whether calls must first wait for that, and for the backends that restore first.
        self._must_prepare = self._must_load
        #: Whether a tool or a resource may have been given the box.
        self._is_used = False
        self._preparing = anyio.Lock(fast_acquire=True)
        self._has_ended = False

    @property
    def open_resources(self) -> list[str]:
        return [name for name, resource in self._resources.items() if resource.info is not None]

    @property
    def network(self) -> NetworkOptions:
        """The present network policy, as the option that would give it to another box."""
        policy = self.box.egress.policy
        return NetworkOptions(mode=policy.mode, allow=policy.allow)

    def narrow_network(self, network: NetworkOptions) -> None:
        """Take up a policy, unless it would open something that the present one has closed."""
        self._narrow(self.box, network, or_else_close=False)

    def call(self, entry: RegisteredTool, params: Params, emit: Emit) -> Awaitable[Any]:
        """Check a caller's params, and return the running tool."""
        arguments = entry.tool.check(params)
        if self._must_prepare or self._preparing.locked():
            return self._prepare_and_run(entry, arguments, emit)
        return self._run(entry, arguments, emit)

    async def open_resource(self, name: str, options: dict[str, Any], emit: Emit) -> None:
        if name == "box":
            opening = OpeningOptions.parse(options)
            if opening.secrets:
                self.box.add_secrets(opening.secrets)
            await self._open_box(opening.without_secrets())
            await self._prepare(emit)
        else:
            host = self.runtime.registry.find_host(name)
            await self._prepare(emit)
            self._is_used = True
            await self._resource(host).open(emit, options)

    async def close_resource(self, name: str, emit: Emit) -> None:
        if name == "box":
            raise InvalidParams(
                "The box lasts as long as its session. session:reset gives a new one."
            )
        await self.load()
        await self._resource(self.runtime.registry.find_host(name)).close(emit.connection)

    async def load(self) -> None:
        """Look up and hold the chosen checkpoint and workspace, as the first call would."""
        async with self._preparing:
            if self._must_load:
                await self._load(self._chosen)

    async def checkpoint(self, name: str | None) -> tuple[Checkpoint, list[str]]:
        """Save the session. Returns the checkpoint, and words for what won't come back."""
        if name is not None:
            self.owner.require_storage("Leave `name` out.")
        await self.load()
        resources: dict[str, SavedResource] = {}
        not_saved: list[str] = []
        for resource_name, resource in list(self._resources.items()):
            if saved := await resource.save(not_saved):
                resources[resource_name] = saved
        not_saved += (f"{tool}: its session_info" for tool, info in self._api_state.items() if info)
        # The store keeps the image with the files. The operator's policy is not the session's.
        is_default = self.box.egress.policy == self.runtime.boxes.egress.policy
        options = replace(
            self.box.options, image=None, network=None if is_default else self.network
        )
        checkpoint = await self.storage.save(self.box, name, options, resources)
        if self.box.running:
            not_saved += self.box.running.files.not_saved
        return checkpoint, not_saved

    async def restore(
        self,
        reference: str,
        emit: Emit,
        end_calls: Callable[[], Awaitable[None]],
        *,
        may_widen_network: bool,
    ) -> Checkpoint:
        """Go back to a checkpoint. Nothing is given up until a box has started from it.

        Args:
            end_calls: Ends the session's other calls, when the time has come.
        """
        await self.load()
        checkpoint, saved = await self.storage.load(reference)
        chosen = replace(self._chosen, image=None)
        if not may_widen_network:
            chosen = replace(chosen, network=self.network)
        box = self._new_box(chosen, saved)
        box.origin = checkpoint
        async with AsyncExitStack() as preparations:
            try:
                await box.start()
                if workspace := self.storage.workspace:
                    replacing = workspace.replacing(checkpoint)
                    replace_files = await preparations.enter_async_context(replacing)
            except BaseException:
                with anyio.CancelScope(shield=True):
                    await box.destroy()
                raise
            with anyio.CancelScope(shield=True):
                await end_calls()
                await self._clean_up()
                if self._has_ended:  # its end didn't wait this long
                    await box.destroy()
                    raise Cancelled("The session has ended.")
                if workspace:  # that box was only a trial
                    await box.destroy()
                    box = self._new_box(chosen, saved)
                    box.origin = workspace
                    self._adopt(box, None)  # a working session, even if the record can't be written
                    await replace_files()
                self._adopt(box, saved)
                await self.storage.note_restored(checkpoint)
        with suppress(ToolError):  # the next call tries again, and reports it
            await self._prepare(emit)
        return checkpoint

    async def end(self) -> None:
        """Clean up for good. Cancel its calls before this."""
        self._has_ended = True
        await self._clean_up()

    async def _clean_up(self) -> None:
        """Clean up every resource, newest first, and then the box."""
        current_session_id.set(self.id)
        for resource in sorted(self._resources.values(), key=lambda r: -r.opened_at):
            await resource.end()
        self._api_state.clear()
        await self.box.destroy()

    def _run(self, entry: RegisteredTool, arguments: dict[str, Any], emit: Emit) -> Awaitable[Any]:
        tool, self._is_used = entry.tool, True
        context = {
            "worker_id": self.id,
            "box": self.box,
            "emit": emit,
            "session_owner": self.owner,
        }
        if entry.host:
            return self._resource(entry.host).call(tool, arguments, context)
        if entry.problem:
            raise Unavailable(f"{tool.name} is unavailable: {entry.problem}")
        if "session_info" in tool.supplied:
            context["session_info"] = self._api_state.setdefault(tool.name, {})
        return tool.run(arguments, context)

    async def _prepare_and_run(
        self, entry: RegisteredTool, arguments: dict[str, Any], emit: Emit
    ) -> Any:
        await self._prepare(emit)
        return await self._run(entry, arguments, emit)

    async def _prepare(self, emit: Emit) -> None:
        """Do what must come before a fork's first call. The lock keeps waiting calls in order."""
        async with self._preparing:
            if self._must_load:
                await self._load(self._chosen)
            for name, resource in list(self._resources.items()):
                if resource.saved and self.runtime.registry.hosts[name].backend.restores_first:
                    self._is_used = True
                    await resource.open(emit)
            self._must_prepare = False

    async def _open_box(self, options: BoxOptions) -> None:
        async with self._preparing:
            if any(_origin(self._chosen) + _origin(options)):
                wanted = self._chosen.merge(options)
                if not self._is_used and not self.box.started:
                    await self._load(wanted)
                    options = NO_OPTIONS
                elif _origin(wanted) != _origin(self._chosen):
                    raise ToolError(
                        "A checkpoint or a workspace must be chosen before the session's first "
                        "tool call. Call session:reset first, or session:restore."
                    )
            options = _without_origin(options)
            await self.box.start(options if options.chosen else None)

    async def _load(self, chosen: BoxOptions) -> None:
        """Put a box that starts from the checkpoint or workspace in the unused one's place."""
        checkpoint = saved = None
        if chosen.checkpoint:
            checkpoint, saved = await self.storage.load_origin(chosen.checkpoint)
        box = self._new_box(chosen, saved)
        # It may have been narrowed already.
        self._narrow(box, self.network, or_else_close=False)
        await self.storage.use_workspace(chosen.workspace, self.id, checkpoint)
        box.origin = self.storage.workspace or checkpoint
        self._chosen, self._must_load = chosen, False
        self._adopt(box, saved)

    def _new_box(self, chosen: BoxOptions, saved: SavedSession | None) -> SessionBox:
        """A box with a checkpoint's options, but for those that this session has chosen."""
        options, network = _without_origin(chosen), None
        if saved:
            earlier, network = saved.box_options, saved.box_options.network
            if not self._inherits_mounts:
                earlier = replace(earlier, mounts=None)
            env = (earlier.env or {}) | (options.env or {})
            options = replace(
                earlier, **options.chosen | {"env": env or None, "network": options.network}
            )
        box = self.runtime.boxes.new_box(self.owner, options)
        box.secrets = self.box.secrets
        if network:
            self._narrow(box, network, or_else_close=chosen.network is None)
        return box

    @staticmethod
    def _narrow(box: SessionBox, network: NetworkOptions, *, or_else_close: bool) -> None:
        """Give a box a policy, unless that would open something which it has closed."""
        try:
            box.egress.set_policy(network.mode, network.allow, may_widen=False)
        except NotPermitted:
            if or_else_close:
                box.egress.set_policy("none", None, may_widen=False)

    def _adopt(self, box: SessionBox, saved: SavedSession | None) -> None:
        """Go on with this box, and with resources that take up their saved state as they open."""
        self.box, self._resources, self._must_prepare = box, {}, True
        hosts = self.runtime.registry.hosts
        for name, state in saved.resources.items() if saved else ():
            if name in hosts:
                self._resource(hosts[name]).saved = state

    def _resource(self, host: BackendHost) -> Resource:
        if host.name not in self._resources:
            self._resources[host.name] = Resource(host, self)
        return self._resources[host.name]


def _origin(options: BoxOptions) -> tuple[str | None, str | None]:
    return options.checkpoint, options.workspace


def _without_origin(options: BoxOptions) -> BoxOptions:
    """The options that are the provider's business. The box is given its `origin` apart."""
    return replace(options, checkpoint=None, workspace=None) if any(_origin(options)) else options
