"""A substitute for `IPython.display`, for boxes that don't have IPython.

A library that finds IPython in `sys.modules` expects all of it. So the substitute is there only
for the user's `import` statement: it leaves as soon as a name is taken from it.
"""

from __future__ import annotations

import html
import json
import os
import sys
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from .adapters import adapt_ipython
from .display import display


class DisplayObject:
    """Data of one MIME type, given as it is, as a file or as a URL."""

    mime = "text/plain"

    def __init__(
        self, data: Any = None, url: str | None = None, filename: Any = None, **_: object
    ) -> None:
        if isinstance(data, str) and data.startswith(("http://", "https://")):
            data, url = None, data
        elif isinstance(data, (str, os.PathLike)) and self._names_file(data):
            filename = data
        self.data = self._read(Path(filename)) if filename else data
        self.url = url

    def __repr__(self) -> str:
        return f"<IPython.core.display.{type(self).__name__} object>"

    def _names_file(self, data: Any) -> bool:
        return os.path.isfile(data)

    def _read(self, path: Path) -> Any:
        return path.read_text("utf-8")

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        if self.data is None and self.url:
            return {"text/plain": f"[{self.url} isn't fetched. Download it, and display the file.]"}
        return {self.mime: self.data}


class Image(DisplayObject):
    mime = "image/png"  # the gateway goes by the content

    def _names_file(self, data: Any) -> bool:
        return "." in str(data) or os.path.isfile(data)  # base64 has no dots

    def _read(self, path: Path) -> bytes:
        return path.read_bytes()


class JSON(DisplayObject):
    mime = "application/json"

    def _read(self, path: Path) -> Any:
        return json.loads(path.read_bytes())


class Math(DisplayObject):
    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {"text/latex": f"$\\displaystyle {self.data.strip('$')}$"}


class IFrame:
    def __init__(self, src: str, *_: object, **__: object) -> None:
        self.src = src

    def _repr_html_(self) -> str:
        return f'<iframe src="{html.escape(self.src)}"></iframe>'


class FileLink:
    def __init__(self, path: Any, *_: object, **__: object) -> None:
        self.path = path

    def __repr__(self) -> str:
        return str(os.path.abspath(self.path))


class Audio:
    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __repr__(self) -> str:
        return "[Sound and video can't be played here. Save a file, or display frames as images.]"


_TEXT_CLASSES = {
    "Markdown": "text/markdown",
    "HTML": "text/html",
    "Latex": "text/latex",
    "SVG": "image/svg+xml",
    "Javascript": "application/javascript",
    "Pretty": "text/plain",
    "Code": "text/plain",
}


def _display_as(mime: str, *values: object, raw: bool = False, **_: object) -> None:
    display(*({mime: value} if raw else value for value in values), raw=raw)


def _module(name: str, names: dict[str, Any]) -> ModuleType:
    """A module that has those names, and notices when one is looked up."""

    def look_up(attribute: str) -> Any:
        if attribute not in names:
            raise AttributeError(
                f"{name} has no {attribute} here. For all of IPython, run `%pip install ipython`."
            )
        _withdraw()
        return names[attribute]

    names["__all__"] = [each for each in names if not each.startswith("_")]
    module = ModuleType(name)
    vars(module).update(__getattr__=look_up, __dir__=lambda: list(names), __path__=[])
    return module


@lru_cache(maxsize=None)
def _modules() -> dict[str, ModuleType]:
    classes: list[type] = [DisplayObject, Image, JSON, Math, IFrame, FileLink, Audio]
    classes += [type(n, (DisplayObject,), {"mime": mime}) for n, mime in _TEXT_CLASSES.items()]
    names = SimpleNamespace(Video=Audio, update_display=display, **{c.__name__: c for c in classes})
    for name, mime in _TEXT_CLASSES.items():
        setattr(names, f"display_{name.lower()}", partial(_display_as, mime))
    adapt_ipython(names)
    public = _module("IPython.display", vars(names))
    core = _module("IPython.core", {"display": public})
    package = _module(
        "IPython",
        {
            "display": public,
            "core": core,
            "get_ipython": lambda: None,
            "version_info": (8, 24, 0, ""),
            "__version__": "8.24.0",
        },
    )
    vars(package)["_withdraw_substitute"] = _withdraw
    return {**{m.__name__: m for m in (package, public, core)}, "IPython.core.display": public}


class _Loader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _modules()["IPython"]

    def exec_module(self, package: ModuleType) -> None:
        sys.modules.update(_modules())


def substitute_spec() -> ModuleSpec:
    loader: Any = _Loader()
    return ModuleSpec("IPython", loader, is_package=True)


def _withdraw() -> None:
    for name, module in _modules().items():
        if sys.modules.get(name) is module:  # and not the real one, installed since
            del sys.modules[name]
