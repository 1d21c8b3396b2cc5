"""Evaluating one cell after another, with the same variables."""

from __future__ import annotations

import _ast
import builtins
import os
import sys

from .changes import InstalledPackages, WorkspaceModules
from .imports import OWN_PREFIX, Module, WithoutWorkspace, import_stdlib
from .output import notes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

#: How the file names of cells begin.
CELL_PREFIX = "<cell "
_FLAGS = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_CO_COROUTINE = 0x80


class Cells:
    """Runs cells in one shared namespace, and reports their values and errors."""

    def __init__(self) -> None:
        # A real module, so that pickle finds the classes and functions that cells define.
        main = sys.modules["__main__"] = Module("__main__")
        self.variables = vars(main)
        self.variables["__builtins__"] = builtins
        self._count = 0
        self._unlisted: dict[str, str] = {}
        self._interruptible = False
        self._loop: Any = None
        self.packages = InstalledPackages()
        self.workspace_modules = WorkspaceModules()

    def interrupt(self, *_: object) -> None:
        """A signal handler that raises KeyboardInterrupt, but only while a cell runs."""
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
        self._try(self.packages.refresh)
        self._try(self.workspace_modules.handle_edited)
        failure = self._try(lambda: self._run_and_show(code, name))
        self._try(self.workspace_modules.track_new)
        drawing_failure = None
        if "matplotlib.pyplot" in sys.modules:
            if isinstance(failure, KeyboardInterrupt):  # drawing could take until we are killed
                sys.modules["matplotlib.pyplot"].close("all")
            drawing_failure = self._try(_show_figures)
        if (error := drawing_failure if failure is None else failure) is not None:
            message = describe_safely(str, error)
            with WithoutWorkspace():  # `traceback` imports more as it goes
                traceback = describe_safely(format_traceback, error)
            notes.send_texts(b"error", type(error).__name__, message, traceback)
        for stream in sys.stdout, sys.stderr:
            self._try(lambda: stream.flush())  # noqa: B023

    def _try(self, action: Callable[[], object]) -> BaseException | None:
        """Run an action, which may be interrupted, and return what it raised."""
        try:
            try:
                self._interruptible = True
                action()
            finally:
                self._interruptible = False
        except BaseException as error:
            self._interruptible = False  # again, as the interrupt may have struck in `finally`
            if notes.cell_pid != os.getpid() and isinstance(error, SystemExit):
                raise  # in a process that the code forked
            return error
        return None

    def _run_and_show(self, code: str, name: str) -> None:
        value = self.evaluate(self.parse(code, name), name)
        if value is None:
            return
        if type(value).__module__ == "builtins":
            text = repr(value)
        else:
            from .on_demand.display import render

            text = render(value)
        notes.send_texts(b"value", text)

    def parse(self, code: str, name: str) -> Any:
        """The syntax tree of a cell. Magics are looked for only in what isn't valid Python."""
        try:
            return compile(code, name, "exec", _FLAGS | _ast.PyCF_ONLY_AST, dont_inherit=True)
        except SyntaxError:
            from .on_demand.magic_syntax import MAGICS, translate

            if (python := translate(code)) == code:
                raise
        if MAGICS not in vars(builtins):
            from .on_demand.magics import Magics

            vars(builtins)[MAGICS] = Magics(self)
        return compile(python, name, "exec", _FLAGS | _ast.PyCF_ONLY_AST, dont_inherit=True)

    def evaluate(self, tree: Any, name: str, scope: dict[str, Any] | None = None) -> object:
        """Run a syntax tree, with `scope` as its globals, and return its last value."""
        parts = [(tree, "exec")]
        if tree.body and isinstance(tree.body[-1], _ast.Expr):
            parts.append((_ast.Expression(tree.body.pop().value), "eval"))
        value = None
        for compiled in [compile(p, name, mode, _FLAGS, dont_inherit=True) for p, mode in parts]:
            value = self._execute(compiled, self.variables if scope is None else scope)
        return value

    def _execute(self, compiled: CodeType, scope: dict[str, Any]) -> object:
        value = eval(compiled, scope)
        if not compiled.co_flags & _CO_COROUTINE:
            return value
        # The loop runs only for cells that await, so that others are free to call `asyncio.run`.
        asyncio = import_stdlib("asyncio")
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


def _show_figures() -> None:
    from .on_demand.display import show_figures  # loaded with matplotlib

    show_figures()


def describe_safely(describe: Callable[[BaseException], str], error: BaseException) -> str:
    try:
        return describe(error)
    except Exception:  # `__str__` is the user's, and memory may be short
        return ""


def format_traceback(error: BaseException) -> str:
    """Format a traceback that begins in a cell, and has no frame of the runner."""
    import traceback

    summary = traceback.TracebackException.from_exception(error)
    while summary.stack and not summary.stack[0].filename.startswith(CELL_PREFIX):
        del summary.stack[0]
    related = [summary]
    for each in related:
        each.stack[:] = [frame for frame in each.stack if not frame.filename.startswith(OWN_PREFIX)]
        members = getattr(each, "exceptions", None) or ()
        related += [e for e in (each.__cause__, each.__context__, *members) if e is not None]
    return "".join(summary.format())
