"""The shape of `box.providers.kubernetes`."""

from typing import Annotated, Any

from msgspec import Meta

from schemas.config import Seconds, Section


class PodTemplate(Section, frozen=True):
    metadata: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    spec: dict[str, Any] = {}  # noqa: RUF012


class KubernetesSettings(Section, frozen=True):
    #: By default, the gateway pod's service account, else the file that kubectl would read.
    kubeconfig: str | None = None
    context: str | None = None
    namespace: Annotated[str, Meta(pattern=r"^[a-z0-9-]{1,63}\Z")] = "towline-boxes"
    image: str = "python:3.13-slim"
    #: Other images that a session may choose.
    images: tuple[str, ...] = ()
    runtime_class: str | None = None
    pod_template: PodTemplate = PodTemplate()
    require_network_policy: bool = True
    schedule_timeout: Seconds = 120
    start_timeout: Annotated[float, Meta(gt=0, le=86_400)] = 600
    sweep_interval: Seconds = 60
