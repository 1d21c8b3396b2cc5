"""Which gateway a container belongs to. Several may share one engine, even from other hosts."""

import os
import socket
import time
from typing import Any

import psutil

HOST_LABEL = "towline.gateway.host"
PID_LABEL = "towline.gateway.pid"
#: A live gateway starts a container as soon as it has created it.
_LONGEST_START_SECONDS = 3600


def _this_host() -> str:
    """A name for this host and process namespace, within which process ids can be compared."""
    namespace = "/proc/self/ns/pid"
    return socket.gethostname() + (os.readlink(namespace) if os.path.exists(namespace) else "")


def our_labels() -> dict[str, str]:
    """The labels that mark a container as this gateway's."""
    return {HOST_LABEL: _this_host(), PID_LABEL: str(os.getpid())}


def is_abandoned(container: dict[str, Any]) -> bool:
    """Whether an entry of the engine's list of containers has surely lost its gateway."""
    labels = container["Labels"]
    pid = labels.get(PID_LABEL, "")
    if labels[HOST_LABEL] == _this_host() and pid.isdecimal() and not psutil.pid_exists(int(pid)):
        return True
    old: bool = time.time() - container["Created"] > _LONGEST_START_SECONDS
    return old and container["State"] in ("created", "exited", "dead")
