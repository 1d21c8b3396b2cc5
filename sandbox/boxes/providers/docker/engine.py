"""The Docker engine, through the blocking `docker` package, kept off the event loop."""

import posixpath
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import docker
from anyio.abc import SocketStream
from docker.errors import APIError, DockerException, NotFound
from urllib3.exceptions import HTTPError

from sandbox.boxes.providers.docker import ownership, raw_socket
from sandbox.boxes.providers.docker.attachment import Attachment
from sandbox.boxes.providers.docker.support import Support
from sandbox.context import report_progress
from schemas.errors import Unavailable

T = TypeVar("T")

#: Further requests queue here, and so leave the shared worker threads to the rest of the gateway.
_PARALLEL_REQUESTS = 8
_PROGRESS_SECONDS = 0.5
_FAILURES = (DockerException, HTTPError, OSError)


def _explain(error: Exception) -> str:
    return str(error.explanation if isinstance(error, APIError) else error)


class Engine:
    """A connection to an engine. Its methods raise Unavailable, with the engine's explanation."""

    def __init__(self, url: str | None) -> None:
        """Connect, which blocks. With no `url`, find the engine as the `docker` command does."""
        try:
            self._api: Any = docker.APIClient(url) if url else docker.from_env().api
            self.version: str = self._api.version()["Version"]
            self.support = Support.from_info(self._api.info())
        except _FAILURES as error:
            raise Unavailable(
                f"No Docker engine answers ({error}). Start Docker and let this user use it, or "
                "set box.providers.docker.url."
            ) from None
        # Only a plain socket can be taken over by the event loop.
        if not self._api.base_url.startswith(("http+docker://localhost", "http://")):
            raise Unavailable(
                "Docker over TLS or ssh:// is not supported. Forward the engine's socket with "
                "`ssh -L`, and name the near end in box.providers.docker.url."
            )
        self._limiter = anyio.CapacityLimiter(_PARALLEL_REQUESTS)
        # Measuring walks a container's files, which must not hold up the starts of others.
        self._measuring = anyio.Semaphore(2)

    def close(self) -> None:
        self._api.close()

    async def sweep(self) -> None:
        """Remove the containers that dead gateways left."""
        ours = {"label": ownership.HOST_LABEL}
        containers = await self._request(self._api.containers, all=True, filters=ours)
        for container in filter(ownership.is_abandoned, containers):
            await self._remove(container["Id"])

    async def image_id(self, name: str) -> str | None:
        def inspect() -> str | None:
            with suppress(NotFound):
                return str(self._api.inspect_image(name)["Id"])
            return None

        return await self._request(inspect)

    async def pull(self, name: str) -> str:
        """Pull an image, and return its id."""
        await report_progress(f"Pulling {name}")
        in_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)
        layers: dict[str, dict[str, int]] = {}
        next_report = 0.0
        try:
            events = await in_thread(partial(self._api.pull, name, stream=True, decode=True))
            while event := await in_thread(next, events, None):
                if "error" in event:
                    raise DockerException(event["error"])
                if event.get("status") == "Downloading":
                    layers[event["id"]] = event["progressDetail"]
                if layers and anyio.current_time() > next_report:
                    next_report = anyio.current_time() + _PROGRESS_SECONDS
                    done, total = (
                        sum(layer.get(field, 0) for layer in layers.values()) / 1e6
                        for field in ("current", "total")
                    )
                    await report_progress(f"Pulling {name}: {done:.0f} of {total:.0f} MB")
            return str((await in_thread(self._api.inspect_image, name))["Id"])
        except _FAILURES as error:
            raise Unavailable(f"Docker can't pull {name}: {_explain(error)}") from None

    async def volumes(self, image: str) -> list[str]:
        """The paths at which an image asks for volumes."""
        config = (await self._request(self._api.inspect_image, image)).get("Config") or {}
        return [posixpath.normpath(f"/{path.lstrip('/')}") for path in config.get("Volumes") or ()]

    async def unpack(self, container: str, archive: bytes) -> None:
        """Add the files of a tar to a container, with their owners."""
        await self._request(self._api.put_archive, container, "/", archive)

    @asynccontextmanager
    async def create(
        self, image: str, options: dict[str, Any], host_options: dict[str, Any]
    ) -> AsyncIterator[str]:
        """Yield the id of a new container, and remove it afterwards."""

        def create() -> str:
            created = self._api.create_container(
                image,
                labels=ownership.our_labels(),
                host_config=self._api.create_host_config(**host_options),
                use_config_proxy=False,  # the user's proxy settings may hold a password
                **options,
            )
            return str(created["Id"])

        container = await self._request(create)
        try:
            yield container
        finally:
            with anyio.CancelScope(shield=True):  # each request has the client's own timeout
                await self._remove(container)

    @asynccontextmanager
    async def start(self, container: str) -> AsyncIterator[Attachment]:
        """Start a container, and yield its streams."""
        # Attached first, so that no output is missed and no running container lacks an owner.
        with await self._request(raw_socket.attach, self._api, container) as attached:
            with anyio.CancelScope(shield=True):
                stream = await SocketStream.from_socket(attached)
            async with Attachment(stream) as attachment:
                await self._request(self._api.start, container)
                yield attachment

    async def bytes_written(self, container: str) -> int:
        """How much the container has added to its image."""
        this = {"id": container}
        async with self._measuring:
            found = await self._request(self._api.containers, size=True, filters=this)
        return sum(entry.get("SizeRw", 0) for entry in found)

    async def _remove(self, container: str) -> None:
        # This fails if the container is removing itself, or the engine is down. Either way it goes.
        with suppress(Unavailable):
            await self._request(self._api.remove_container, container, force=True, v=True)

    async def _request(self, request: Callable[..., T], *args: object, **kwargs: object) -> T:
        call = partial(request, *args, **kwargs)
        try:
            return await anyio.to_thread.run_sync(call, limiter=self._limiter)
        except _FAILURES as error:
            raise Unavailable(f"Docker failed: {_explain(error)}") from None
