"""The `bash` resource: persistent shells, jobs and terminals."""

from sandbox.server.backends.resources.bash.backend import BashBackend

__all__ = ["BashBackend"]
