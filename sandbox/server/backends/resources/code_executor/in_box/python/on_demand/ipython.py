"""A substitute for `IPython.display`, for boxes that don't have IPython."""

from __future__ import annotations

import html
import json
import os
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .adapters import adapt_ipython
from .display import display

_SUBMODULES = ("IPython.display", "IPython.core", "IPython.core.display")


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


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, package: Any) -> None:
        public, core = ModuleType("IPython.display"), ModuleType("IPython.core")
        classes: list[type] = [DisplayObject, Image, JSON, Math, IFrame, FileLink, Audio]
        classes += [type(n, (DisplayObject,), {"mime": mime}) for n, mime in _TEXT_CLASSES.items()]
        vars(public).update({c.__name__: c for c in classes}, Video=Audio, update_display=display)
        for name, mime in _TEXT_CLASSES.items():
            vars(public)[f"display_{name.lower()}"] = partial(_display_as, mime)
        adapt_ipython(public)
        vars(core).update(display=public, __path__=[])
        sys.modules.update(zip(_SUBMODULES, (public, core, public)))
        # Libraries that find IPython imported ask for its version and its shell.
        vars(package).update(version_info=(8, 24, 0, ""), __version__="8.24.0")
        vars(package).update(get_ipython=lambda: None, display=public, core=core)
        package._forget_substitute = _forget


def substitute_spec() -> ModuleSpec:
    loader: Any = _Loader()
    return ModuleSpec("IPython", loader, is_package=True)


def _forget() -> None:
    for name in ("IPython", *_SUBMODULES):
        sys.modules.pop(name, None)
