"""Setting libraries up for cells as they are imported. The user's own settings come later."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from .display import BACKEND, display, show_figures
from .fonts import add_fallback_fonts

#: How much of a table is printed: its columns, and the characters of a line and of a value.
_COLUMNS, _LINE_CHARS, _VALUE_CHARS = 100, 2000, 100


def _show(value: object, *_: object, **__: object) -> None:
    display(value)


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _matplotlib(matplotlib: Any) -> None:
    """Make `plt.show()` send images. Child processes would inherit MPLBACKEND, and fail on it."""
    backend = sys.modules[BACKEND] = ModuleType(BACKEND)
    canvas = import_module("matplotlib.backends.backend_agg").FigureCanvasAgg
    vars(backend).update(FigureCanvas=canvas, show=show_figures)
    matplotlib.rcParams["backend"] = f"module://{BACKEND}"


def _pillow(module: Any) -> None:
    module.Image.show = _show


def _pandas(pandas: Any) -> None:
    options = pandas.options.display
    options.max_columns, options.width, options.max_colwidth = _COLUMNS, _LINE_CHARS, _VALUE_CHARS


def _polars(polars: Any) -> None:
    for variable, setter, value in (
        ("POLARS_FMT_MAX_COLS", "set_tbl_cols", _COLUMNS),
        ("POLARS_TABLE_WIDTH", "set_tbl_width_chars", _LINE_CHARS),
        ("POLARS_FMT_STR_LEN", "set_fmt_str_lengths", _VALUE_CHARS),
    ):
        if variable not in os.environ:
            getattr(polars.Config, setter)(value)


def _plotly(io: Any) -> None:
    def show(fig: object, *_: object, **options: object) -> None:
        size = {name: options[name] for name in ("width", "height") if name in options}
        display(import_module("plotly.graph_objects").Figure(fig).update_layout(size))

    io.show = show


def _altair(altair: Any) -> None:
    altair.TopLevelMixin.show = altair.TopLevelMixin.display = _show


def _bokeh(io: Any) -> None:
    io.show, io.output_notebook = _show, _do_nothing


def adapt_ipython(module: Any) -> None:
    """Replace the functions that need IPython's shell."""
    module.display = display
    module.clear_output = _do_nothing
    module.publish_display_data = lambda data, *_, **__: display(data, raw=True)


#: The runner's `LIBRARIES` has the same names.
ADAPTERS: dict[str, Callable[[Any], None]] = {
    "matplotlib": _matplotlib,
    "matplotlib.text": add_fallback_fonts,
    "PIL.Image": _pillow,
    "pandas": _pandas,
    "polars": _polars,
    "plotly.io": _plotly,
    "altair": _altair,
    "bokeh.io": _bokeh,
    "IPython.core.display": adapt_ipython,  # before IPython 8
    "IPython.core.display_functions": adapt_ipython,
}
