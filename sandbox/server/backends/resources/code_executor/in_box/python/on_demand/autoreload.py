"""Reloading an edited module, for `%autoreload`."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from contextlib import suppress
from types import ModuleType

from ..imports import in_workspace
from ..output import remark


def reload(module: ModuleType) -> None:
    """Reload a module, and move imported names and instances to its new functions and classes."""
    before = dict(vars(module))
    with suppress(OSError):  # bytecode passes for current after an edit within the same second
        os.remove(before.get("__cached__") or "")
    try:
        importlib.reload(module)
    except Exception as error:
        remark(f"{module.__file__} could not be reloaded. {type(error).__name__}: {error}")
        return
    replacements = {
        id(old): vars(module).get(name, old)
        for name, old in before.items()
        if callable(old) and getattr(old, "__module__", None) == module.__name__
    }
    namespaces = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
    for namespace in (vars(sys.modules["__main__"]), *filter(in_workspace, namespaces)):
        for name, value in list(namespace.items()):
            namespace[name] = replacements.get(id(value), value)
    for instance in gc.get_objects():
        if new_class := replacements.get(id(type(instance))):
            with suppress(TypeError, AttributeError):  # its layout has changed, or it is frozen
                instance.__class__ = new_class
