"""Detecting packages installed, and modules edited, since the last cell."""

from __future__ import annotations

import os
import site
import sys

from .imports import Module, import_stdlib, in_workspace, withdraw_ipython_substitute
from .output import remark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType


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
                withdraw_ipython_substitute()  # the real one may have come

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
        #: Called with an edited module in place of the warning. `%autoreload` sets it.
        self.reload: Callable[[ModuleType], None] | None = None
        self._names = set(sys.modules)
        self._loaded: dict[str, tuple[ModuleType, int]] = {}

    def track_new(self) -> None:
        if len(sys.modules) == len(self._names):
            return
        known, self._names = self._names, set(sys.modules)
        for module in map(sys.modules.get, self._names - known):
            # Asking another type of module, such as a lazy one, could run its code.
            if type(module) is Module and in_workspace(vars(module)):
                path = str(module.__file__)
                self._loaded[path] = module, _mtime(path)

    def handle_edited(self) -> None:
        for path, (module, before) in self._loaded.items():
            if (now := _mtime(path)) != before:
                self._loaded[path] = module, now
                if self.reload:
                    self.reload(module)
                else:
                    advice = "To load it anew, use importlib.reload or the reset tool."
                    remark(f"{path} has changed since its import. {advice}")
