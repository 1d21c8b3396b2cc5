"""Runs cells of Python. The supervisor's `interpreters` module describes the descriptors.

This shares a process with the user's code, so it loads next to nothing before that needs it.
"""

from __future__ import annotations

import _ast
import _thread
import builtins
import fcntl
import os
import site
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from types import CodeType, ModuleType
    from typing import Any
else:
    import _signal as signal  # the same module, without its import of `enum`

REQUESTS, NOTES, DONE, INTERRUPTS = 4, 5, 6, 7
OWN_FILE, CELL_PREFIX = "<towline>", "<cell "
BACKEND = "towline_backend"
LONGEST_TEXT = 200_000
_CO_COROUTINE = 0x80
_NOTE_LINE_BYTES = 48 * 1024

Module = type(sys)


def own_import(name: str) -> Any:
    """Import from the standard library, though the workspace may have a `token.py` of its own."""
    if name not in sys.modules:
        path = sys.path
        sys.path = [entry for entry in path if entry not in ("", os.environ.get("WORKSPACE"))]
        try:
            __import__(name)
        finally:
            sys.path = path
    return sys.modules[name]


class Notes:
    """Tells the gateway of values, errors and images, while a cell of this process runs."""

    def __init__(self) -> None:
        self.listening_to: int | None = None
        self._lock = _thread.allocate_lock()

    def send(self, kind: bytes, content: bytes) -> None:
        if self.listening_to != os.getpid():
            return
        encode = own_import("binascii").b2a_base64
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
    file = sys.modules["_io"].BytesIO()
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
    """Not through MPLBACKEND, which child processes would inherit and fail on."""
    backend = sys.modules[BACKEND] = Module(BACKEND)
    canvas = __import__("matplotlib.backends.backend_agg", fromlist=["*"]).FigureCanvasAgg
    vars(backend).update(FigureCanvas=canvas, show=show_figures)
    matplotlib.rcParams["backend"] = f"module://{BACKEND}"


def adapt_pillow(module: Any) -> None:
    module.Image.show = lambda image, title=None: display(image)


def adapt_multiprocessing(module: Any) -> None:
    """Only a fork has the cells' functions. From Python 3.14, the default would wait for ever."""
    module.context._default_context._default_context = module.get_context("fork")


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


class Packages:
    """Keeps up with what is installed after the start."""

    def __init__(self) -> None:
        self._directories = site.getsitepackages()
        if site.ENABLE_USER_SITE:
            self._add_user_site(site.getusersitepackages())
        self._stamps = self._take_stamps()
        self._known = self._path_files()

    def refresh(self) -> None:
        if (stamps := self._take_stamps()) == self._stamps:
            return
        self._stamps = stamps
        own_import("importlib").invalidate_caches()
        known, self._known = self._known, self._path_files()
        for directory, name in sorted(self._known - known):  # as `pip install -e` leaves
            site.addpackage(directory, name, None)

    def _add_user_site(self, directory: str) -> None:
        """Python skips it if it is missing at the start, and remembers a missing path for good."""
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError:
            return
        if directory not in sys.path:
            later = [i for i, entry in enumerate(sys.path) if entry in self._directories]
            sys.path.insert(min(later, default=len(sys.path)), directory)
        self._directories.append(directory)

    def _take_stamps(self) -> list[int]:
        return [os.stat(path).st_mtime_ns for path in self._directories if os.access(path, os.R_OK)]

    def _path_files(self) -> set[tuple[str, str]]:
        present = (path for path in self._directories if os.access(path, os.R_OK))
        return {(path, n) for path in present for n in os.listdir(path) if n.endswith(".pth")}


class OwnModules:
    """Notices when a module of the workspace is edited, which importing it again doesn't."""

    def __init__(self) -> None:
        self._workspace = os.environ["WORKSPACE"] + "/"
        self._names = set(sys.modules)
        self._stamps: dict[str, int] = {}

    def note_new(self) -> None:
        if len(sys.modules) == len(self._names):
            return
        known, self._names = self._names, set(sys.modules)
        for module in map(sys.modules.get, self._names - known):
            # Asking another type of module, such as a lazy one, could run its code.
            path = vars(module).get("__file__") if type(module) is Module else None
            if str(path).startswith(self._workspace) and "/site-packages/" not in str(path):
                self._stamps[str(path)] = self._stamp(str(path))

    def report_edited(self) -> None:
        for path, before in self._stamps.items():
            if (now := self._stamp(path)) != before:
                self._stamps[path] = now
                advice = "To load it anew, use importlib.reload or code:reset."
                os.write(2, os.fsencode(f"[{path} has changed since its import. {advice}]\n"))

    def _stamp(self, path: str) -> int:
        return os.stat(path).st_mtime_ns if os.access(path, os.F_OK) else 0


class Cells:
    def __init__(self) -> None:
        # A real module, so that pickle finds the classes and functions that cells define.
        main = sys.modules["__main__"] = Module("__main__")
        self._variables = vars(main)
        self._variables["__builtins__"] = builtins
        self._count = 0
        self._unlisted: dict[str, str] = {}
        self._interruptible = False
        self._loop: Any = None
        self._packages = Packages()
        self._own_modules = OwnModules()

    def interrupt(self, *_: object) -> None:
        if self._interruptible:
            raise KeyboardInterrupt

    def list_sources(self, linecache: Any) -> None:
        """Let tracebacks and `inspect` find the cells' lines."""
        while self._unlisted:
            name, code = self._unlisted.popitem()
            lines = [line + "\n" for line in code.replace("\r\n", "\n").split("\n")]
            linecache.cache[name] = (len(code), None, lines, name)

    def run(self, code: str) -> None:
        self._count += 1
        name = f"{CELL_PREFIX}{self._count}>"
        self._unlisted[name] = code
        if "linecache" in sys.modules:
            self.list_sources(sys.modules["linecache"])
        self._attempt(self._packages.refresh)
        self._attempt(self._own_modules.report_edited)
        failure = self._attempt(lambda: self._evaluate(code, name))
        self._attempt(self._own_modules.note_new)
        if isinstance(failure, KeyboardInterrupt) and "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close("all")  # drawing could outlast the grace
        drawing_failure = self._attempt(show_figures)
        if (error := drawing_failure if failure is None else failure) is not None:
            message, traceback = (text_or_nothing(f, error) for f in (str, format_traceback))
            notes.send_texts(b"error", type(error).__name__, message, traceback)
        for stream in sys.stdout, sys.stderr:
            self._attempt(lambda: stream.flush())  # noqa: B023

    def _attempt(self, action: Callable[[], object]) -> BaseException | None:
        try:
            try:
                self._interruptible = True
                action()
            finally:
                self._interruptible = False
        except BaseException as error:
            self._interruptible = False  # again, as the interrupt may have struck in `finally`
            if notes.listening_to != os.getpid() and isinstance(error, SystemExit):
                raise  # in a process that the code forked
            return error
        return None

    def _evaluate(self, code: str, name: str) -> None:
        flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        tree: Any = compile(code, name, "exec", flags | _ast.PyCF_ONLY_AST, dont_inherit=True)
        parts = [(tree, "exec")]
        if tree.body and isinstance(tree.body[-1], _ast.Expr):
            parts.append((_ast.Expression(tree.body.pop().value), "eval"))
        value = None
        for compiled in [compile(p, name, mode, flags, dont_inherit=True) for p, mode in parts]:
            value = self._execute(compiled)
        if value is not None:
            show_image(value)
            notes.send_texts(b"value", repr(value))

    def _execute(self, compiled: CodeType) -> object:
        value = eval(compiled, self._variables)
        if not compiled.co_flags & _CO_COROUTINE:
            return value
        # The loop runs only for cells that await, so that others are free to call `asyncio.run`.
        asyncio = own_import("asyncio")
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(value)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if not task.done():
                task.cancel()
                self._loop.run_until_complete(asyncio.gather(task, return_exceptions=True))


def text_or_nothing(describe: Callable[[BaseException], str], error: BaseException) -> str:
    try:
        return describe(error)
    except Exception:  # `__str__` is the user's, and memory may be short
        return ""


def format_traceback(error: BaseException) -> str:
    """It begins in a cell, and has no frame of this file."""
    traceback = own_import("traceback")
    summary = traceback.TracebackException.from_exception(error)
    while summary.stack and not summary.stack[0].filename.startswith(CELL_PREFIX):
        del summary.stack[0]
    related = [summary]
    for each in related:
        each.stack[:] = [frame for frame in each.stack if frame.filename != OWN_FILE]
        members = getattr(each, "exceptions", None) or ()
        related += [e for e in (each.__cause__, each.__context__, *members) if e is not None]
    return "".join(summary.format())


def serve() -> None:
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
        "matplotlib": adapt_matplotlib,
        "multiprocessing": adapt_multiprocessing,
        "PIL.Image": adapt_pillow,
    }
    sys.meta_path.insert(0, AfterImport(adapters))

    # A byte on the pipe raises SIGIO. SIGINT would be lost in `os.system`, which ignores it.
    signal.signal(signal.SIGIO, cells.interrupt)
    fcntl.fcntl(INTERRUPTS, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(INTERRUPTS, fcntl.F_SETFL, os.O_ASYNC)

    me = os.getpid()
    with open(REQUESTS, "rb") as requests:
        while header := requests.read(5):
            code = requests.read(int.from_bytes(header[1:], "big")).decode().lstrip("\ufeff")
            notes.listening_to = me
            cells.run(code)
            if os.getpid() != me:  # the code forked, and this is its child
                os._exit(0)
            notes.listening_to = None
            os.write(DONE, b".")


if __name__ == "__main__":
    _keep_alive = sys.modules["__main__"]  # `Cells` gives the name to another module
    serve()
