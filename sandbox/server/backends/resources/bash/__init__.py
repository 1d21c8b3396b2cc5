"""The `bash` resource: persistent shells."""

from sandbox.server.backends.resources.bash.backend import BashBackend

__all__ = ["BashBackend"]
