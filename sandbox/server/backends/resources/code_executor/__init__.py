"""The `code` resource: Python and JavaScript that keep their state between calls."""

from sandbox.server.backends.resources.code_executor.backend import CodeBackend

__all__ = ["CodeBackend"]
