"""Pictures of the charts that a notebook leaves to its page: Plotly, Bokeh, Altair and SVG."""

from __future__ import annotations

import base64
import io
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from ..output import notes, remark
from .markup import save

_BROWSERS = ("chromium-headless-shell", "chrome-headless-shell", "chromium", "google-chrome")
# The box is the sandbox, and allows no other inside it.
_BROWSER_OPTIONS = (
    *("--headless", "--no-sandbox", "--no-zygote", "--disable-dev-shm-usage", "--hide-scrollbars"),
    "--enable-unsafe-swiftshader",
    "--disable-background-networking",
    "--virtual-time-budget=5000",
)
_PAGE = '<!doctype html><meta charset="utf-8"><body style="margin:0">'
_WIDTH, _HEIGHT = 800, 500


def show_plotly(figure: Any) -> None:
    width, height = figure.layout.width or _WIDTH, figure.layout.height or _HEIGHT
    chart = figure.to_html(full_html=False, default_height=height, auto_play=False)
    _show_page("Plotly figure", _PAGE + chart, width, height)


def show_bokeh(layout: Any) -> None:
    page = import_module("bokeh.embed").file_html(layout, import_module("bokeh.resources").INLINE)
    _show_page("Bokeh plot", page, *_bokeh_size(layout))


def show_altair(chart: Any) -> None:
    try:
        import_module("vl_convert")
    except ImportError:
        remark("To see this Altair chart, run `%pip install vl-convert-python` and show it again.")
        return
    file = io.BytesIO()
    chart.save(file, format="png")
    notes.send(b"image", file.getvalue())


def show_svg(svg: str | bytes) -> None:
    data = base64.b64encode(svg.encode() if isinstance(svg, str) else svg).decode()
    style = "width:100vw;height:100vh;object-fit:contain"
    page = f'{_PAGE}<img style="{style}" src="data:image/svg+xml;base64,{data}">'
    _show_page("SVG", page, _WIDTH, _HEIGHT)


SHOW: dict[str, Callable[[Any], None]] = {
    "plotly": show_plotly,
    "bokeh": show_bokeh,
    "altair": show_altair,
}


def _bokeh_size(layout: Any) -> tuple[int, int]:
    """The pixels that a plot, or a row, column or grid of them, takes."""
    children = getattr(layout, "children", None)
    if not children:
        return layout.width or _WIDTH, layout.height or _HEIGHT
    widths: dict[int, int] = {}
    heights: dict[int, int] = {}
    is_row = type(layout).__name__ == "Row"
    for index, child in enumerate(children):
        if not isinstance(child, tuple):  # only a grid's children come with their places
            child = (child, 0, index) if is_row else (child, index, 0)
        (width, height), (row, column) = _bokeh_size(child[0]), child[1:3]
        widths[column] = max(width, widths.get(column, 0))
        heights[row] = max(height, heights.get(row, 0))
    toolbar = 30
    return sum(widths.values()) + toolbar, sum(heights.values()) + toolbar


def _show_page(what: str, html: str, width: float, height: float) -> None:
    """Send a screenshot of a page from the box's own Chromium, or say why there is none."""
    page = html.encode(errors="replace")
    problem = "the box has no Chromium to draw it"
    if browser := next(filter(None, map(shutil.which, _BROWSERS)), None):
        with tempfile.TemporaryDirectory() as folder:
            source, picture = Path(folder, "page.html"), Path(folder, "page.png")
            source.write_bytes(page)
            command = [browser, *_BROWSER_OPTIONS, f"--window-size={width:.0f},{height:.0f}"]
            command += [f"--user-data-dir={folder}", f"--screenshot={picture}", source.as_uri()]
            done = subprocess.run(command, capture_output=True)
            if picture.exists():
                notes.send(b"image", picture.read_bytes())
                return
        problem = f"{browser} ended with code {done.returncode}"
    remark(
        f"This {what} can't be shown, as {problem}. It is saved as {save(page, '.html')}: "
        "serve it and open it in the browser, or draw it with matplotlib."
    )
