"""The `browser` resource: a Chromium of its own for each session.

The default configuration lists it, so no module here imports Playwright until it is used.
"""

from sandbox.server.backends.resources.browser.backend import BrowserBackend

__all__ = ["BrowserBackend"]
