"""The runner's own imports, and a hook on the imports of user code.

The modules of `on_demand` are imported inside functions. Only the form
`from .module import name` works then, as the top package's name has been left to the user.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

Module = type(sys)  # without importing `types`
#: How the names of the runner's modules, and the file names of their code, begin.
OWN_PREFIX = f"{__package__}."
#: The finder of the runner's modules, which the loader has taken off `sys.meta_path`.
_BUNDLE: Any = __spec__.loader
_WORKSPACE = os.environ.get("WORKSPACE", "")


class WithoutWorkspace:
    """A context manager that takes the workspace off `sys.path`, as it may have a `token.py`."""

    def __enter__(self) -> None:
        self._path = sys.path
        sys.path = [entry for entry in sys.path if entry not in ("", _WORKSPACE)]

    def __exit__(self, *_: object) -> None:
        sys.path = self._path


def import_stdlib(name: str) -> Any:
    """Import a standard module, even if the workspace has a file of that name."""
    if name not in sys.modules:
        with WithoutWorkspace():
            __import__(name)
    return sys.modules[name]


class _OwnLoader:
    """Loads a module of the runner, whose imports must not find the workspace's files."""

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        with WithoutWorkspace():
            _BUNDLE.exec_module(module)


class ImportHook:
    """Finds the runner's modules, and adapts a few others once the user's code has loaded them."""

    def __init__(self, adapters: dict[str, Callable[[Any], None]]) -> None:
        self._adapters = adapters

    def find_spec(self, name: str, *arguments: Any) -> Any:
        if name.startswith(OWN_PREFIX):
            if own := _BUNDLE.find_spec(name):
                own.loader = _OwnLoader()
            return own
        if not name.startswith("IPython."):  # a bare `import IPython` may have left it
            withdraw_ipython_substitute()
        if name not in self._adapters and name != "IPython":
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, *arguments) for f in others)), None)
        if name == "IPython":
            return spec or _ipython_substitute()
        # A loader that is a class serves other modules too, and must stay as it is.
        if spec and spec.loader and not isinstance(spec.loader, type):
            load = spec.loader.exec_module

            def load_and_adapt(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self._adapters[name](module)

            spec.loader.exec_module = load_and_adapt
        return spec


def _ipython_substitute() -> Any:
    """The spec of a substitute for IPython, unless it is a library that looks for the real one."""
    importer: Any = sys._getframe(2)
    while importer.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
        importer = importer.f_back
    if not (importer.f_globals.get("__name__") == "__main__" or in_workspace(importer.f_globals)):
        return None
    from .on_demand.ipython import substitute_spec

    return substitute_spec()


def withdraw_ipython_substitute() -> None:
    """Take the substitute out of `sys.modules`, if it is there."""
    if withdraw := getattr(sys.modules.get("IPython"), "_withdraw_substitute", None):
        withdraw()


def in_workspace(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of one of the user's own files."""
    path = str(namespace.get("__file__"))
    return path.startswith(_WORKSPACE + "/") and "/site-packages/" not in path
