"""Creating, connecting to and deleting a box's pod, and sweeping up the pods of dead gateways."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
from lightkube.resources.core_v1 import Pod

from sandbox.boxes.bundle import python_command
from sandbox.boxes.providers.kubernetes import status
from sandbox.boxes.providers.kubernetes.api import Cluster, Pods
from sandbox.boxes.providers.kubernetes.exec_stream import ExecStream
from sandbox.boxes.providers.kubernetes.in_box import pass_stdio
from sandbox.boxes.providers.kubernetes.settings import KubernetesSettings
from sandbox.context import report_progress
from schemas.errors import ToolError, Unavailable

logger = logging.getLogger(__name__)

#: The API server queues creations when sessions start by the hundred.
_SECONDS_TO_CREATE = 30
#: A pod that takes longer is swept up later.
_SECONDS_TO_DELETE = 10
_SECONDS_TO_CHECK = 10
#: A kubelet reports a container's end a moment after its stream has closed.
_SECONDS_TO_EXPLAIN = 5


@asynccontextmanager
async def running_pod(
    cluster: Cluster, manifest: dict[str, Any], settings: KubernetesSettings
) -> AsyncIterator[ExecStream]:
    """Yield the stream to a new pod's supervisor, and delete the pod afterwards."""
    name = manifest["metadata"]["name"]
    async with cluster.pods() as pods:
        try:
            # Shielded, so that the deletion can't overtake it.
            with anyio.move_on_after(_SECONDS_TO_CREATE, shield=True) as creation:
                await pods.create(manifest)
            if creation.cancelled_caught:
                raise Unavailable("The Kubernetes API server is too slow to create a pod.")
            await _wait_until_running(pods, name, settings)
            async with pods.execute(name, python_command(pass_stdio, name)) as stream:
                stream.explain = partial(_why_lost, pods, name)
                yield stream
        finally:
            with anyio.move_on_after(_SECONDS_TO_DELETE, shield=True):
                try:
                    await pods.delete(name)
                except ToolError as error:
                    logger.warning("The pod %s is left for a later sweep: %s", name, error)


async def sweep(cluster: Cluster) -> None:
    """Delete the pods that have ended, or that no gateway still waits for."""
    async with cluster.pods() as pods:
        candidates, now = await pods.not_running()
        for pod in candidates:
            assert pod.metadata and pod.metadata.name
            if status.is_abandoned(pod, now) and not pod.metadata.deletionTimestamp:
                await pods.delete(pod.metadata.name)


async def dry_run(cluster: Cluster, manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a pod as the cluster would admit it. Raises Refused if it never would."""
    with anyio.move_on_after(_SECONDS_TO_CHECK):
        async with cluster.pods() as pods:
            return await pods.create(manifest, dry_run=True)
    raise Unavailable("No answer from the Kubernetes API server.")


async def _wait_until_running(pods: Pods, name: str, settings: KubernetesSettings) -> None:
    began = anyio.current_time()
    unschedulable = None
    scheduling = anyio.CancelScope()

    async def has_started(pod: Pod) -> bool:
        nonlocal unschedulable
        if cause := status.why_ended(pod):
            raise Unavailable(f"The box could not start: {cause}")
        if (reason := status.why_unschedulable(pod)) != unschedulable:
            # An autoscaler may yet add a node, or another box end.
            unschedulable = reason
            scheduling.deadline = began + settings.schedule_timeout if reason else math.inf
            await report_progress(reason or "Found a node")
        return status.is_running(pod)

    with anyio.move_on_after(settings.start_timeout) as starting, scheduling:
        await report_progress(f"Starting the pod {name}")
        await pods.watch(name, has_started)
        return
    setting = "start_timeout" if starting.cancelled_caught else "schedule_timeout"
    cause = unschedulable or await pods.last_warning(name) or "Kubernetes gives no reason"
    raise Unavailable(
        f"The box did not start within {getattr(settings, setting):g} s "
        f"(box.providers.kubernetes.{setting}): {cause}"
    )


async def _why_lost(pods: Pods, name: str) -> str | None:
    async def cause(pod: Pod) -> str | None:
        return status.why_ended(pod)

    with anyio.move_on_after(_SECONDS_TO_EXPLAIN), suppress(ToolError):
        return await pods.watch(name, cause)
    return None
