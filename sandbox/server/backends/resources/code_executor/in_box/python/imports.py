"""The runner's own imports, and a hook on the imports of user code."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

Module = type(sys)  # without importing `types`


class WithoutWorkspace:
    """A context manager that takes the workspace off `sys.path`, as it may have a `token.py`."""

    def __enter__(self) -> None:
        self._path = sys.path
        sys.path = [entry for entry in sys.path if entry not in ("", os.environ.get("WORKSPACE"))]

    def __exit__(self, *_: object) -> None:
        sys.path = self._path


def import_stdlib(name: str) -> Any:
    """Import a standard module, even if the workspace has a file of that name."""
    if name not in sys.modules:
        with WithoutWorkspace():
            __import__(name)
    return sys.modules[name]


class AfterImport:
    """An import hook that adapts a few modules once the user's code has loaded them."""

    def __init__(self, adapters: dict[str, Callable[[Any], None]]) -> None:
        self._adapters = adapters

    def find_spec(self, name: str, *arguments: Any) -> Any:
        if name not in self._adapters:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, *arguments) for f in others)), None)
        # A loader that is a class serves other modules too, and must stay as it is.
        if spec and spec.loader and not isinstance(spec.loader, type):
            load = spec.loader.exec_module

            def load_and_adapt(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self._adapters[name](module)

            spec.loader.exec_module = load_and_adapt
        return spec
