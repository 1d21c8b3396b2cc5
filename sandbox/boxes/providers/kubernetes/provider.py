"""The Kubernetes provider: a pod for each box.

lightkube is optional, so the modules that use it are imported late.
"""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import anyio

from sandbox.boxes.environment import CONTAINER_ENV
from sandbox.boxes.limits import Limits
from sandbox.boxes.options import NO_OPTIONS, BoxOptions
from sandbox.boxes.providers.base import Place, Provider, chosen_image
from sandbox.boxes.providers.kubernetes.manifest import (
    OWN_DIRECTORIES,
    has_own_user,
    pod_manifest,
    requests_used_as_limits,
    template_error,
)
from sandbox.boxes.providers.kubernetes.settings import KubernetesSettings
from sandbox.concurrency.background import Background, import_off_loop
from sandbox.config import ConfigFile
from schemas.errors import ToolError, Unavailable

if TYPE_CHECKING:
    from sandbox.boxes.providers.kubernetes.api import Cluster

logger = logging.getLogger(__name__)


class KubernetesProvider(Provider):
    Settings = KubernetesSettings
    supported_options = frozenset({"image", "limits"})

    settings: KubernetesSettings
    _cluster: "Cluster"
    _fully_requested: Sequence[str] = ()

    def __init__(self, name: str, file: ConfigFile) -> None:
        super().__init__(name, file)
        if self.config.mounts and self.config.provider == name:
            raise file.error(
                ("box", "mounts"),
                "a pod can't see the gateway's files. Give it volumes in "
                "box.providers.kubernetes.pod_template",
            )
        if problem := template_error(self.settings.pod_template):
            raise file.error(("box", "providers", name, "pod_template", "spec"), problem)

    async def prepare(self, background: Background) -> None:
        if not find_spec("lightkube"):
            raise Unavailable(
                "Its client library is missing. Install Towline's `kubernetes` extra, or run "
                "`pip install lightkube`."
            )
        await import_off_loop(f"{__package__}.pod")
        from sandbox.boxes.providers.kubernetes.api import Cluster, Refused
        from sandbox.boxes.providers.kubernetes.pod import dry_run

        settings = self.settings
        kubeconfig = self.file.resolve(settings.kubeconfig) if settings.kubeconfig else None
        self._cluster = await anyio.to_thread.run_sync(
            Cluster, kubeconfig, settings.context, settings.namespace
        )
        try:
            admitted = await dry_run(self._cluster, self._manifest(NO_OPTIONS))
            self._fully_requested = requests_used_as_limits(admitted)
        except Refused:
            raise
        except ToolError as error:  # a full quota or a restarting server will pass
            logger.warning("No box can start just now: %s", error)
        background.start(self._keep_sweeping)

    def describe(self) -> list[str]:
        settings = self.settings
        lines = [
            f"Kubernetes at {self._cluster.server}, namespace {settings.namespace}",
            f"boxes start from {settings.image}",
        ]
        if not has_own_user(settings.pod_template):
            lines.append("box.limits.processes does not apply, as the pod template sets the user")
        return lines

    @asynccontextmanager
    async def open(self, options: BoxOptions) -> AsyncIterator[Place]:
        from sandbox.boxes.providers.kubernetes.pod import running_pod

        manifest, wanted = self._manifest(options), options.limits_within(self.config.limits)
        # The kernel's count of processes is an rlimit here, and a full disk is an eviction.
        counted = has_own_user(self.settings.pod_template)
        limits = Limits(
            memory_mb=wanted.memory_mb,
            processes=wanted.processes if counted else None,
        )
        async with running_pod(self._cluster, manifest, self.settings) as stream:
            yield Place(
                stream=stream,
                env=CONTAINER_ENV,
                own_mounts=OWN_DIRECTORIES,
                limits=limits,
                startup_error=stream.stderr.text,
                monitor=stream.keep_alive,
            )

    def _manifest(self, options: BoxOptions) -> dict[str, Any]:
        image = chosen_image(options.image, self.settings.image, self.settings.images, self.name)
        limits = options.limits_within(self.config.limits)
        return pod_manifest(image, self.settings, limits, self._fully_requested)

    async def _keep_sweeping(self) -> None:
        from sandbox.boxes.providers.kubernetes.pod import sweep

        while True:
            try:
                await sweep(self._cluster)
            except ToolError as error:
                logger.warning("Can't sweep up ended pods: %s", error)
            await anyio.sleep(self.settings.sweep_interval)
