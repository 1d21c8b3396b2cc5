"""Detecting packages installed, and modules edited, since the last cell."""

from __future__ import annotations

import os
import site
import sys

from .imports import Module, import_stdlib


def _mtime(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


class InstalledPackages:
    """Makes packages importable that are installed after the interpreter has started."""

    def __init__(self) -> None:
        self._directories = site.getsitepackages()
        if site.ENABLE_USER_SITE:
            self._add_user_site(site.getusersitepackages())
        self._mtimes = {directory: _mtime(directory) for directory in self._directories}

    def refresh(self) -> None:
        for directory, before in self._mtimes.items():
            if (now := _mtime(directory)) != before:
                self._mtimes[directory] = now
                import_stdlib("importlib").invalidate_caches()
                site.addsitedir(directory)  # reads .pth files, such as `pip install -e` leaves

    def _add_user_site(self, directory: str) -> None:
        """Create the user's site folder, as Python never looks again at a path that was missing."""
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError:
            return
        if directory not in sys.path:
            later = [i for i, entry in enumerate(sys.path) if entry in self._directories]
            sys.path.insert(min(later, default=len(sys.path)), directory)
        self._directories.append(directory)


class WorkspaceModules:
    """Warns when a module imported from the workspace has been edited, and so is out of date."""

    def __init__(self) -> None:
        self._workspace = os.environ["WORKSPACE"] + "/"
        self._names = set(sys.modules)
        self._mtimes: dict[str, int] = {}

    def track_new(self) -> None:
        if len(sys.modules) == len(self._names):
            return
        known, self._names = self._names, set(sys.modules)
        for module in map(sys.modules.get, self._names - known):
            # Asking another type of module, such as a lazy one, could run its code.
            path = vars(module).get("__file__") if type(module) is Module else None
            if str(path).startswith(self._workspace) and "/site-packages/" not in str(path):
                self._mtimes[str(path)] = _mtime(str(path))

    def report_edited(self) -> None:
        for path, before in self._mtimes.items():
            if (now := _mtime(path)) != before:
                self._mtimes[path] = now
                advice = "To load it anew, use importlib.reload or code:reset."
                os.write(2, os.fsencode(f"[{path} has changed since its import. {advice}]\n"))
