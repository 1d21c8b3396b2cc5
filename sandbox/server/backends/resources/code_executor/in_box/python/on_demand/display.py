"""Showing a value as a notebook would, to a reader who takes only text and pictures."""

from __future__ import annotations

import binascii
import io
import re
import sys
from typing import Any

from ..imports import import_stdlib
from ..output import notes, remark

#: The name of the matplotlib backend whose `show` is `show_figures`.
BACKEND = "towline_backend"
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
#: The methods of IPython's display protocol.
_METHODS = {
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "image/svg+xml": "_repr_svg_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "text/html": "_repr_html_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
    "application/pdf": "_repr_pdf_",
}
#: A repr that names the type and no more.
_OPAQUE = re.compile(r"(<[\w.<>]+( object)?( at 0x\w+)?>)?")
_CHART_CLASSES = {
    ("plotly", "BaseFigure"),
    ("altair", "TopLevelMixin"),
    ("bokeh", "LayoutDOM"),
}


class DisplayHandle:
    """What `display(display_id=…)` returns. Output can't be taken back, so an update adds to it."""

    def display(self, value: object, **options: Any) -> None:
        display(value, **options)

    update = display

    def __repr__(self) -> str:
        return "<DisplayHandle>"


def display(*values: Any, raw: bool = False, display_id: object = None, **_: object) -> Any:
    """Show each value. With `raw`, each is a dict from MIME types to data."""
    for value in values:
        if text := _show_formats(None, value) if raw else _show(value):
            print(text)
    return DisplayHandle() if display_id else None


def render(value: object) -> str:
    """Send a value's picture if it has one, and return the text that stands for the value."""
    if text := _show(value):
        return text
    return f"<{type(value).__name__}>" if _chart_library(value) else repr(value)


def show_figures(*_: object, **__: object) -> None:
    """Send and close the open figures. One that can't be drawn raises, but spoils no other."""
    pyplot: Any = sys.modules.get("matplotlib.pyplot")
    failure = None
    for number in pyplot.get_fignums() if pyplot else ():
        try:
            _show(pyplot.figure(number))
        except Exception as error:
            failure = failure or error
    if failure:
        raise failure


def _chart_library(value: object) -> str | None:
    bases = {
        (str(base.__module__).partition(".")[0], base.__name__) for base in type(value).__mro__
    }
    return next((library for library, _ in bases & _CHART_CLASSES), None)


def _show(value: Any) -> str:
    """Send a value's picture, or else return its text."""
    figures, pillow = sys.modules.get("matplotlib.figure"), sys.modules.get("PIL.Image")
    file = io.BytesIO()
    if figures and isinstance(value, figures.Figure):
        try:
            value.savefig(file, format="png", bbox_inches="tight")
        finally:
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(value)
        notes.send(b"image", file.getvalue())
    elif pillow and isinstance(value, pillow.Image):
        fits_png = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (value if fits_png else value.convert("RGB")).save(file, "PNG", compress_level=3)
        notes.send(b"image", file.getvalue())
    elif library := _chart_library(value):
        from .charts import SHOW

        SHOW[library](value)
    elif hasattr(type(value), "_ipython_display_") and not _has(value, "_repr_mimebundle_"):
        value._ipython_display_()
    else:
        bundle = _call(value, "_repr_mimebundle_", include=None, exclude=None)
        return _show_formats(value, bundle or {})
    return ""


def _has(value: object, method: str) -> bool:
    # Asks the type, as a mock or a proxy claims every attribute.
    return callable(getattr(type(value), method, None))


def _call(value: object, method: str, **arguments: object) -> Any:
    """The data from one method of the protocol, without metadata. None if it has none or fails."""
    if not _has(value, method):
        return None
    try:
        data = getattr(value, method)(**arguments)
    except NotImplementedError:
        return None
    except Exception as error:
        remark(f"{type(value).__name__}.{method} failed. {type(error).__name__}: {error}")
        return None
    return data[0] if isinstance(data, tuple) else data


def _show_formats(value: object, bundle: dict[str, Any]) -> str:
    """Show the format that reads best. The value's methods supply those that the bundle lacks."""

    def get(mime: str) -> Any:
        return bundle.get(mime) or _call(value, _METHODS.get(mime, ""))

    for mime in _PICTURES:
        if picture := get(mime):
            notes.send(b"image", _binary(picture))
            return ""
    if svg := get("image/svg+xml"):
        from .charts import show_svg

        show_svg(svg)
        return ""
    if markdown := get("text/markdown"):
        return str(markdown)
    plain = str(bundle.get("text/plain") or ("" if value is None and bundle else repr(value)))
    if not _OPAQUE.fullmatch(plain):
        return plain
    if html := get("text/html"):
        from .markup import show_html

        return show_html(str(html))
    if latex := get("text/latex"):
        return str(latex)
    if (data := get("application/json")) is not None:
        return str(import_stdlib("json").dumps(data, ensure_ascii=False, default=repr))
    if pdf := get("application/pdf"):
        from .markup import save

        remark(f"A PDF can't be shown here. It is saved as {save(_binary(pdf), '.pdf')}.")
    elif get("application/javascript"):
        remark("JavaScript isn't run, as there is no page. Use the browser.")
    elif others := sorted(bundle.keys() - {"text/plain"}):
        remark(f"{', '.join(others)} can't be shown. Convert it to text or a PNG.")
    return plain


def _binary(data: str | bytes) -> bytes:
    """The protocol allows binary data as it is, or in base64."""
    return binascii.a2b_base64(data) if isinstance(data, str) else data
