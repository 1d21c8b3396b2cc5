"""The `file` resource: the files of the session's box."""

from sandbox.server.backends.resources.files.backend import FileBackend

__all__ = ["FileBackend"]
