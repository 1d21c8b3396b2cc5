"""The `browser` resource: one Chromium, and a private context in it for each session.

The default configuration lists it, so no module here imports Playwright until it is used.
"""

from sandbox.server.backends.resources.browser.backend import BrowserBackend

__all__ = ["BrowserBackend"]
