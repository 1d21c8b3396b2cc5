"""The manifest of a box's pod: the provider's defaults, with the operator's template over them."""

import math
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from sandbox.boxes.bundle import SUPERVISOR_ARGV, python_command
from sandbox.boxes.providers.base import Place
from sandbox.boxes.providers.kubernetes.in_box import copy_image, init
from sandbox.boxes.providers.kubernetes.settings import KubernetesSettings, PodTemplate
from schemas.config import LimitsConfig

CONTAINER = "box"
#: Marks the pods that any gateway may sweep up, once they have ended.
LABEL = ("app.kubernetes.io/name", "towline-box")
#: Tells other gateways how long this pod's owner waits for it.
START_TIMEOUT_ANNOTATION = "towline/start-timeout"

#: Those that are on the box's volume.
OWN_DIRECTORIES = (Place.workspace, Place.home, "/tmp")
#: Far above the ids of real users, and of the ranges that user namespaces are given.
_USER_IDS = range(2**30, 2**31 - 1)
#: With `hostUsers: false`, a pod has only ids below 65536, which no other pod shares.
_USER_ID_IN_NAMESPACE = 1000


class _Container(msgspec.Struct, rename="camel"):
    name: str
    image: str | None = None
    command: list[str] | None = None
    args: list[str] | None = None
    security_context: dict[str, Any] = {}


class _TemplateSpec(msgspec.Struct, rename="camel"):
    """As much of a template as we must understand. The API server checks all of it."""

    containers: list[_Container] = []
    init_containers: list[_Container] = []
    security_context: dict[str, Any] = {}


def template_error(template: PodTemplate) -> str | None:
    """What is wrong with a template, if anything."""
    try:
        containers = msgspec.convert(template.spec, _TemplateSpec).containers
    except msgspec.ValidationError as error:
        return str(error)
    if [container.name for container in containers] not in ([], [CONTAINER]):
        return (
            f'`containers` may hold only the one named "{CONTAINER}", or the pod would outlive it. '
            'Put a sidecar in `initContainers`, with "restartPolicy": "Always"'
        )
    if any(container.image or container.command or container.args for container in containers):
        return "the box runs the supervisor, from the image that the `image` setting names"
    return None


def has_own_user(template: PodTemplate) -> bool:
    """Whether each box runs as a user of its own, whose processes the kernel can count."""
    spec = msgspec.convert(template.spec, _TemplateSpec)
    contexts = spec.security_context, *(box.security_context for box in spec.containers)
    return not any("runAsUser" in context for context in contexts)


def requests_used_as_limits(admitted_pod: dict[str, Any]) -> list[str]:
    """The resources whose limit equals their request, in a pod as the cluster would admit it.

    GKE Autopilot lowers limits to their requests, so there a box must request all that it may use.
    """
    [box] = (entry for entry in admitted_pod["spec"]["containers"] if entry["name"] == CONTAINER)
    limits, requests = (box.get("resources", {}).get(key, {}) for key in ("limits", "requests"))
    return [name for name in limits if limits[name] == requests.get(name)]


def pod_manifest(
    image: str,
    settings: KubernetesSettings,
    limits: LimitsConfig,
    fully_requested: Collection[str] = (),
) -> dict[str, Any]:
    """A new pod. Of the resources in `fully_requested`, it requests as much as its limit."""
    name = f"box-{secrets.token_hex(8)}"
    own_user = has_own_user(settings.pod_template)
    pod = _default_pod(settings, limits)
    if own_user:
        in_namespace = settings.pod_template.spec.get("hostUsers") is False
        user = _USER_ID_IN_NAMESPACE if in_namespace else secrets.choice(_USER_IDS)
        pod = _merge(pod, _as_user(user))
    pod = _merge(pod, msgspec.to_builtins(settings.pod_template))

    [box] = pod["spec"]["containers"]
    box["image"] = image
    ceilings = box.get("resources", {}).get("limits", {})
    if raised := {key: ceilings[key] for key in fully_requested if key in ceilings}:
        box["resources"] = _merge(box["resources"], {"requests": raised})
    inherited = ("image", "imagePullPolicy", "resources", "securityContext", "env")
    copier = {key: box[key] for key in inherited if key in box} | {
        "name": "copy-image",
        "command": _literal(python_command(copy_image, "/towline", *OWN_DIRECTORIES)),
        "volumeMounts": [{"name": "disk", "mountPath": "/towline"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    processes = limits.processes if own_user else 0
    network = "closed" if settings.require_network_policy else "any"
    arguments = name, str(settings.start_timeout), str(processes), network, *SUPERVISOR_ARGV
    box["command"] = _literal(python_command(init, *arguments))
    pod["spec"]["initContainers"] = [copier, *pod["spec"].get("initContainers", ())]
    essentials = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": dict([LABEL]),
            "annotations": {START_TIMEOUT_ANNOTATION: str(math.ceil(settings.start_timeout))},
        },
        "spec": {"restartPolicy": "Never"},
    }
    return dict(_merge(pod, essentials))


def _default_pod(settings: KubernetesSettings, limits: LimitsConfig) -> dict[str, Any]:
    """A pod that meets the `restricted` Pod Security Standard."""
    box = {
        "name": CONTAINER,
        "resources": {
            "limits": {
                "memory": f"{limits.memory_mb}Mi",
                "ephemeral-storage": f"{limits.disk_mb}Mi",
            },
            # Left out, these would equal the limits, and a node would hold a handful of boxes.
            "requests": {
                "cpu": f"{limits.cpu_weight}m",
                "memory": f"{min(limits.memory_mb, 256)}Mi",
                "ephemeral-storage": f"{min(limits.disk_mb, 256)}Mi",
            },
        },
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            *(_mount("disk", path) for path in OWN_DIRECTORIES),
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        "containers": [box],
        "runtimeClassName": settings.runtime_class,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "hostname": "box",
        # The proxy resolves names. A lookup in the box should fail at once, not wait for DNS.
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
        "terminationGracePeriodSeconds": 1,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [
            {"name": "disk", "emptyDir": {}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        ],
    }
    return {"metadata": {}, "spec": spec}


def _as_user(user: int) -> dict[str, Any]:
    """The part of a pod that runs it as a user whom its image doesn't know, and names that user."""
    files = {
        "passwd": f"root:x:0:0::/root:/bin/bash\nagent:x:{user}:{user}::{Place.home}:/bin/bash\n",
        "group": f"root:x:0:\nagent:x:{user}:\n",
    }
    items = [
        {"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['towline/{name}']"}}
        for name in files
    ]
    mounts = [_mount("accounts", f"/etc/{name}") for name in files]
    return {
        "metadata": {"annotations": {f"towline/{name}": text for name, text in files.items()}},
        "spec": {
            "securityContext": {"runAsUser": user, "runAsGroup": user},
            "volumes": [{"name": "accounts", "downwardAPI": {"items": items}}],
            "containers": [{"name": CONTAINER, "volumeMounts": mounts}],
        },
    }


def _mount(volume: str, path: str) -> dict[str, str]:
    return {"name": volume, "mountPath": path, "subPath": Path(path).name}


def _literal(command: list[str]) -> list[str]:
    """Escape a container's command, in which Kubernetes would expand `$(NAME)`."""
    return [argument.replace("$", "$$") for argument in command]


def _merge(ours: Any, theirs: Any, key: str = "") -> Any:
    """Lay `theirs` over `ours`, changing neither. A null removes a member."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        merged = ours | {name: _merge(ours.get(name), new, name) for name, new in theirs.items()}
        return {name: value for name, value in merged.items() if value is not None}
    if isinstance(ours, list) and isinstance(theirs, list):
        if key == "containers":
            return [_merge(ours[0], theirs[0])] if theirs else ours
        if identity := {"volumes": "name", "volumeMounts": "mountPath"}.get(key):
            replaced = [entry.get(identity) for entry in theirs if isinstance(entry, dict)]
            return [entry for entry in ours if entry[identity] not in replaced] + theirs
    return theirs
