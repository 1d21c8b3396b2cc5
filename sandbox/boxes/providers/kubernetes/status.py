"""Reading a pod's status: whether it runs, and if not, why, in Kubernetes' own words."""

from datetime import datetime, timedelta

from lightkube.models.core_v1 import ContainerStatus, PodStatus
from lightkube.resources.core_v1 import Pod

from sandbox.boxes.providers.kubernetes.manifest import CONTAINER, START_TIMEOUT_ANNOTATION

_FATAL_REASONS = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
)
#: A kubelet that is pulling many images at once says this, and tries again.
_THROTTLED = "pull QPS exceeded"
_CLEANUP_ALLOWANCE = timedelta(seconds=10)
_LONGEST_QUOTE = 1000


def is_running(pod: Pod) -> bool:
    return any(c.name == CONTAINER and c.state and c.state.running for c in _containers(pod))


def why_unschedulable(pod: Pod) -> str | None:
    for condition in _status(pod).conditions or ():
        if condition.type == "PodScheduled" and condition.status == "False":
            return quote(condition.reason, condition.message)
    return None


def why_ended(pod: Pod) -> str | None:
    """Why the box will never run, or runs no more. None if it runs or still may."""
    status = _status(pod)
    if status.phase == "Failed" and status.reason:
        return quote(status.reason, status.message)
    for condition in status.conditions or ():
        if condition.type == "DisruptionTarget" and condition.status == "True":
            return quote(condition.reason, condition.message)
    if pod.metadata and pod.metadata.deletionTimestamp:
        return "its pod was deleted"
    for container in _containers(pod):
        waiting = container.state and container.state.waiting
        throttled = waiting and _THROTTLED in (waiting.message or "")
        if waiting and waiting.reason in _FATAL_REASONS and not throttled:
            return quote(waiting.reason, waiting.message)
        ended = container.state and container.state.terminated
        if ended and container.name == CONTAINER and not ended.exitCode:
            return "its stream to the gateway was cut, from inside it or on the way"
        if ended and (container.name == CONTAINER or (ended.exitCode and status.phase == "Failed")):
            return quote(f"{ended.reason} (exit code {ended.exitCode})", ended.message)
    return None


def is_abandoned(pod: Pod, now: datetime) -> bool:
    """Whether no gateway can still want this pod. One that runs ends itself with its stream."""
    phase = _status(pod).phase
    if phase != "Pending":
        return phase in ("Succeeded", "Failed")
    assert pod.metadata and pod.metadata.creationTimestamp
    timeout = (pod.metadata.annotations or {}).get(START_TIMEOUT_ANNOTATION, "")
    waited = now - pod.metadata.creationTimestamp - _CLEANUP_ALLOWANCE
    return timeout.isdecimal() and waited.total_seconds() > int(timeout)


def quote(reason: str | None, message: str | None) -> str:
    """A reason and a message of Kubernetes', joined and cut to fit in an error."""
    return ": ".join(filter(None, (reason, message))).strip()[:_LONGEST_QUOTE]


def _status(pod: Pod) -> PodStatus:
    return pod.status or PodStatus()


def _containers(pod: Pod) -> list[ContainerStatus]:
    status = _status(pod)
    return [*(status.initContainerStatuses or ()), *(status.containerStatuses or ())]
