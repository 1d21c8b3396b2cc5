"""A cell's rich output: values, errors and images, written to the side channel.

The gateway's `side_channel` module has the format.
"""

from __future__ import annotations

import _thread
import io
import os
import sys

from .imports import Module, import_stdlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BACKEND = "towline_backend"
NOTES = 5
LONGEST_TEXT = 200_000
_NOTE_LINE_BYTES = 48 * 1024


class Notes:
    """Sends values, errors and images to the gateway."""

    def __init__(self) -> None:
        #: The process that is running a cell. Its forks, and threads between cells, send nothing.
        self.cell_pid: int | None = None
        self._lock = _thread.allocate_lock()

    def send(self, kind: bytes, content: bytes) -> None:
        if self.cell_pid != os.getpid():
            return
        encode = import_stdlib("binascii").b2a_base64
        starts = range(0, len(content), _NOTE_LINE_BYTES)
        lines = b"".join(encode(content[start : start + _NOTE_LINE_BYTES]) for start in starts)
        rest = memoryview(b"\n@%s\n%s.\n" % (kind, lines))
        with self._lock:
            while rest:
                rest = rest[os.write(NOTES, rest) :]

    def send_texts(self, kind: bytes, *texts: str) -> None:
        half, fields = LONGEST_TEXT // 2, []
        for text in texts:
            omitted = max(0, len(text) - LONGEST_TEXT)
            kept = text[:half] + text[-half:] if omitted else text
            fields.append(f"{omitted} " + kept.replace("\0", "\\x00"))
        self.send(kind, "\0".join(fields).encode(errors="backslashreplace"))


notes = Notes()


def show_image(value: Any) -> bool:
    """Send a value as an image, if it is one."""
    figures, pillow = sys.modules.get("matplotlib.figure"), sys.modules.get("PIL.Image")
    file = io.BytesIO()
    if figures and isinstance(value, figures.Figure):
        try:
            value.savefig(file, format="png", bbox_inches="tight")
        finally:
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(value)
    elif pillow and isinstance(value, pillow.Image):
        fits_png = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (value if fits_png else value.convert("RGB")).save(file, "PNG", compress_level=3)
    elif hasattr(type(value), "_repr_png_") and isinstance(png := value._repr_png_(), bytes):
        file.write(png)
    else:
        return False
    notes.send(b"image", file.getvalue())
    return True


def show_figures(*_: object, **__: object) -> None:
    """Send and close the open figures. One that can't be drawn raises, but spoils no other."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    failure = None
    for number in pyplot.get_fignums() if pyplot else ():
        try:
            show_image(pyplot.figure(number))  # type: ignore[union-attr]
        except Exception as error:
            failure = failure or error
    if failure:
        raise failure


def display(*values: object) -> None:
    """Show each value: as an image if it is one, and otherwise by printing its repr."""
    for value in values:
        if not show_image(value):
            print(repr(value))


def adapt_matplotlib(matplotlib: Any) -> None:
    """Make `plt.show()` send images. Child processes would inherit MPLBACKEND, and fail on it."""
    backend = sys.modules[BACKEND] = Module(BACKEND)
    canvas = __import__("matplotlib.backends.backend_agg", fromlist=["*"]).FigureCanvasAgg
    vars(backend).update(FigureCanvas=canvas, show=show_figures)
    matplotlib.rcParams["backend"] = f"module://{BACKEND}"


def adapt_pillow(module: Any) -> None:
    module.Image.show = lambda image, title=None: display(image)
