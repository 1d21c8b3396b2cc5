"""The `browser` resource: a Chromium of its own for each session."""

from sandbox.server.backends.resources.browser.backend import BrowserBackend

__all__ = ["BrowserBackend"]
