"""Playwright's async API, imported at its first use, which is in `BrowserBackend.warmup`.

The default configuration lists the browser's tools, and that must not cost a slow import.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from playwright.async_api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.startswith("_"):  # the import system asks for `__path__`
            raise AttributeError(name)
        return getattr(importlib.import_module("playwright.async_api"), name)
