"""Finds Chromium."""

import os
import shutil
import sys
from pathlib import Path

from sandbox.server.backends import Unavailable

# The headless shell comes first: it makes a context several times faster.
_SEARCH = (
    (
        ("chromium-headless-shell", "chrome-headless-shell"),
        ("chromium_headless_shell-*/*/*headless[-_]shell",),
    ),
    (
        ("chromium", "google-chrome-stable", "google-chrome", "chromium-browser"),
        ("chromium-*/*/chrome", "chromium-*/*/*.app/Contents/MacOS/*"),
    ),
)


def find_chromium(configured: str | None, config_directory: Path) -> Path:
    """Look in the configuration, then on PATH, then in Playwright's cache."""
    if configured:
        path = config_directory / os.path.expanduser(configured)
        if found := shutil.which(path) or shutil.which(configured):
            return _follow_links(found)
        raise Unavailable(f"resources.browser.config.executable: {configured} is not a program.")
    programs: list[str] = []
    for names, patterns in _SEARCH:
        cached = [path for pattern in patterns for path in _playwright_cache().glob(pattern)]
        cached.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        programs += filter(None, map(shutil.which, [*names, *cached]))
    if programs:  # a snap comes last, as it can't run in bubblewrap
        return _follow_links(min(programs, key=_is_snap))
    raise Unavailable(
        "Chromium is not installed. Install the system package chromium-headless-shell, run "
        "`playwright install --with-deps --only-shell chromium`, or set "
        "resources.browser.config.executable."
    )


def _is_snap(program: str) -> bool:
    return Path(program).resolve().name == "snap"


def _follow_links(program: str) -> Path:
    """Resolve a link, unless it leads to `snap`, which picks its app by the link's name."""
    return Path(program).absolute() if _is_snap(program) else Path(program).resolve()


def _playwright_cache() -> Path:
    if chosen := os.environ.get("PLAYWRIGHT_BROWSERS_PATH"):
        return Path(chosen)
    if sys.platform == "darwin":
        return Path.home() / "Library/Caches/ms-playwright"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ms-playwright"
