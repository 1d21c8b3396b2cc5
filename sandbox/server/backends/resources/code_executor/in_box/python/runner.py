"""Runs cells of Python. `in_box.service` describes the descriptors.

This shares a process with the user's code, so it loads next to nothing before that needs it.
"""

from __future__ import annotations

import builtins
import fcntl
import os
import sys

from . import on_demand  # noqa: F401  (its modules can be imported later, but it can not)
from .cells import Cells
from .imports import OWN_PREFIX, ImportHook
from .output import NOTES, notes

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any
else:
    import _signal as signal  # the same module, without its import of `enum`

SOURCE, REQUESTS, DONE, INTERRUPTS = 3, 4, 6, 7
#: The modules that `adapters.ADAPTERS` has a function for.
LIBRARIES = (
    *("matplotlib", "matplotlib.text", "PIL.Image", "pandas", "polars"),
    *("plotly.io", "altair", "bokeh.io", "IPython.core.display", "IPython.core.display_functions"),
)
#: The loader takes these out of `sys.modules`, where the runner's later imports look for them.
_OWN_MODULES = {n: m for n, m in sys.modules.items() if f"{n}.".startswith(OWN_PREFIX)}


def display(*values: object, **options: Any) -> Any:
    """Show each value, as IPython's function of this name does."""
    from .on_demand.display import display

    return display(*values, **options)


def adapt_library(module: Any) -> None:
    from .on_demand.adapters import ADAPTERS

    try:  # noqa: SIM105
        ADAPTERS[module.__name__](module)
    except AttributeError:  # it is another version, or the user's own module of that name
        pass


def adapt_multiprocessing(module: Any) -> None:
    """Make `fork` the default, as it was before Python 3.14: only a fork has cells' functions."""
    if module.get_all_start_methods()[0] != "fork":
        choose = module.set_start_method
        choose("fork")
        # A second choice would be refused, and the user's must not count as one.
        module.set_start_method = lambda method, force=False: choose(method, force=True)


def serve() -> None:
    """Run each cell that comes, until the requests end."""
    os.close(SOURCE)
    for fd in REQUESTS, NOTES, DONE, INTERRUPTS:
        os.set_inheritable(fd, False)
    stream: Any
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    vars(builtins)["display"] = display
    # The usual two close stdin before they raise.
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    cells = Cells()
    adapters = {
        "linecache": cells.list_sources,
        "multiprocessing": adapt_multiprocessing,
        **dict.fromkeys(LIBRARIES, adapt_library),
    }
    sys.modules.update(_OWN_MODULES)
    sys.meta_path.insert(0, ImportHook(adapters))

    # A byte on the pipe raises SIGIO. SIGINT would be lost in `os.system`, which ignores it.
    signal.signal(signal.SIGIO, cells.interrupt)
    fcntl.fcntl(INTERRUPTS, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(INTERRUPTS, fcntl.F_SETFL, os.O_ASYNC)

    me = os.getpid()
    with open(REQUESTS, "rb") as requests:
        while header := requests.read(5):
            code = requests.read(int.from_bytes(header[1:], "big")).decode().lstrip("\ufeff")
            notes.cell_pid = me
            cells.run(code)
            if os.getpid() != me:  # the code forked, and this is its child
                os._exit(0)
            notes.cell_pid = None
            os.write(DONE, b".")
