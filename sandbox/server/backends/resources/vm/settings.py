"""The operator's settings for `vm`, and a session's options."""

from typing import Annotated

from msgspec import Meta

from sandbox.net.ssh import SshTarget
from sandbox.server.backends import Section

Side = Annotated[int, Meta(ge=200, le=4096)]


class RemoteDesktop(SshTarget, kw_only=True, frozen=True):
    """A machine to log in to, with a VNC server on its loopback."""

    vnc_port: Annotated[int, Meta(ge=1, le=65535)] = 5900
    vnc_password: str | None = None
    #: The X display that the server shows. Without it, the machine is used through VNC alone.
    display: Annotated[str, Meta(pattern=r"^:\d+(\.0)?$")] | None = None
    xauthority: str | None = None


class VmSettings(Section, frozen=True):
    width: Side = 1280
    height: Side = 800
    #: If there are any, sessions lease these and none is started in a box.
    desktops: tuple[RemoteDesktop, ...] = ()
    lease_timeout: Annotated[float, Meta(ge=0, le=500)] = 60


class VmOptions(Section, frozen=True):
    width: Side | None = None
    height: Side | None = None
