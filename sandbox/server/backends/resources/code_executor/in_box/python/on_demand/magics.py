"""The usual magics of IPython. A method `line_NAME` is `%NAME`, and `cell_NAME` is `%%NAME`."""

from __future__ import annotations

import ast
import getopt
import linecache
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..imports import import_stdlib
from ..output import notes
from .autoreload import reload
from .display import BACKEND, display, show_figures
from .shell import Lines, expand, run_command

if TYPE_CHECKING:
    from ..cells import Cells

#: Line magics that run the program of that name, and cell magics that give it the cell.
_COMMANDS = ("ls", "cat", "cp", "mv", "rm", "mkdir", "rmdir", "conda", "mamba", "uv")
_INTERPRETERS = ("bash", "sh", "python", "python3", "perl", "ruby")
#: Line magics that set up a notebook's own workings, which don't apply here.
_IGNORED = ("config", "aimport", "xmode")
_MARKUP = {"html": "text/html", "markdown": "text/markdown", "latex": "text/latex"}


class UsageError(Exception):
    """A magic is unknown, or was given the wrong arguments."""

    __module__ = "builtins"  # so that tracebacks give its bare name


class Call:
    """One use of a magic: its arguments, its cell's body, and where in the user's code it is."""

    def __init__(self, arguments: str, body: str, frame: FrameType) -> None:
        self.arguments, self.body = arguments, body
        self.file, self.line = frame.f_code.co_filename, frame.f_lineno
        at_top = frame.f_locals is frame.f_globals
        self.scope = frame.f_globals if at_top else {**frame.f_globals, **frame.f_locals}

    def expanded(self) -> str:
        return expand(self.arguments, self.scope)

    def options(self, letters: str, *names: str) -> tuple[dict[str, str], list[str]]:
        """The options, described as for `getopt`, and the words after them."""
        try:
            options, words = getopt.getopt(shlex.split(self.expanded(), True), letters, list(names))
        except (getopt.GetoptError, ValueError) as error:
            raise UsageError(str(error)) from None
        return dict(options), words


class Magics:
    """What `magic_syntax` turns magics into calls of."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._previous_directory = os.getcwd()

    def line(self, name: str, arguments: str) -> object:
        call = Call(arguments, "", sys._getframe(1))
        if name in _IGNORED:
            return None
        if name in _COMMANDS:
            return self._shell(f"{name} {call.expanded()}")
        if name.startswith("%"):
            raise UsageError(f"%{name} must be the first line of its cell.")
        return self._find("line_", "%", name, _COMMANDS + _IGNORED)(call)

    def cell(self, name: str, arguments: str, body: str) -> object:
        call = Call(arguments, body, sys._getframe(1))
        if name in _MARKUP:
            return display({_MARKUP[name]: body}, raw=True)
        if name in _INTERPRETERS:
            call.arguments = f"{name} {arguments}"
            name = "script"
        return self._find("cell_", "%%", name, (*_INTERPRETERS, *_MARKUP))(call)

    def _find(self, prefix: str, sign: str, name: str, others: tuple[str, ...]) -> Any:
        if method := getattr(self, prefix + name, None):
            return method
        known = [*others, *(each[len(prefix) :] for each in dir(self) if each.startswith(prefix))]
        raise UsageError(f"There is no {sign}{name} here. There are: {' '.join(sorted(known))}.")

    # Programs

    def _shell(self, command: str, capture: bool = False) -> Lines | None:
        lines = run_command(command, capture)
        self._cells.packages.refresh()  # the same cell may import what this installed
        return lines

    def line_system(self, call: Call) -> None:
        self._shell(call.expanded())

    def line_sx(self, call: Call) -> Lines | None:
        return self._shell(call.expanded(), capture=True)

    def line_pip(self, call: Call) -> None:
        # A shell would take the `>` of `pandas>=2` for a redirection.
        arguments = re.sub(r"(?<!\S)\w[\w.,\[\]-]*[<>]=[\w.,<>=!*]+", r"'\g<0>'", call.expanded())
        self._shell(f"{shlex.quote(sys.executable)} -m pip {arguments}")

    def cell_script(self, call: Call) -> None:
        words = shlex.split(call.expanded())
        command = [word for word in words if word != "--no-raise-error"]
        if not command:
            raise UsageError("%%script needs a program.")
        if unsupported := {"--bg", "--out", "--err"}.intersection(command):
            raise UsageError(f"There is no {min(unsupported)} here. Use bash:start or `x = !cmd`.")
        subprocess.run(command, input=f"{call.body}\n".encode(), check=command == words)

    def line_run(self, call: Call) -> None:
        options, words = call.options("im")
        if not words:
            raise UsageError("%run needs a file, or -m and a module.")
        runpy, variables = import_stdlib("runpy"), self._cells.variables
        run = runpy.run_module if "-m" in options else runpy.run_path
        if "-m" not in options:
            words[0] += ".py" if os.path.isfile(f"{words[0]}.py") else ""
            if words[0].endswith(".ipynb"):
                raise UsageError("%run takes no notebooks. Run their cells one by one.")
        folder = os.path.dirname(os.path.abspath(words[0]))
        argv, sys.argv = sys.argv, words
        sys.path.insert(0, folder)
        try:
            defined = run(words[0], variables if "-i" in options else None, "__main__")
            variables.update((n, v) for n, v in defined.items() if not n.startswith("__"))
        except SystemExit as exit:
            if exit.code:
                raise
        finally:
            sys.argv = argv
            sys.path.remove(folder)

    # Files and the environment

    def line_cd(self, call: Call) -> None:
        options, words = call.options("q")
        target, here = " ".join(words) or "~", os.getcwd()
        os.chdir(self._previous_directory if target == "-" else os.path.expanduser(target))
        self._previous_directory = here
        if "-q" not in options:
            print(os.getcwd())

    def line_pwd(self, call: Call) -> str:
        return os.getcwd()

    def line_env(self, call: Call) -> object:
        name, *value = re.split(r"\s*=\s*|\s+", call.expanded(), maxsplit=1)
        if value:
            os.environ[name] = value[0]
            return None
        if name and name not in os.environ:
            raise UsageError(f"The environment has no {name}.")
        return os.environ[name] if name else dict(os.environ)

    line_set_env = line_env

    def cell_writefile(self, call: Call) -> None:
        options, words = call.options("a", "append")
        if len(words) != 1:
            raise UsageError("%%writefile needs one file name.")
        path = Path(words[0]).expanduser()
        verb = "Appending to" if options else "Overwriting" if path.exists() else "Writing"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if options else "w", encoding="utf-8") as file:
            file.write(call.body if call.body.endswith("\n") else call.body + "\n")
        print(verb, path)

    cell_file = cell_writefile

    # Running code

    def _parse(self, call: Call, code: str) -> Any:
        """Parse a cell magic's body, or the end of a line magic, at its place in the cell."""
        if call.body:
            return self._cells.parse("\n" * call.line + code, call.file)
        tree = self._cells.parse("\n" * (call.line - 1) + code, call.file)
        column = max(0, linecache.getline(call.file, call.line).encode().rfind(code.encode()))
        node: Any
        for node in ast.walk(tree):
            if hasattr(node, "col_offset"):
                node.col_offset += column
                node.end_col_offset += column
        return tree

    def _evaluate(self, call: Call) -> object:
        tree = self._parse(call, call.body or call.arguments)
        return self._cells.evaluate(tree, call.file, call.scope)

    def line_time(self, call: Call) -> object:
        cpu, wall = time.process_time(), time.perf_counter()
        value = self._evaluate(call)
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        print(f"CPU time: {_duration(cpu)}\nWall time: {_duration(wall)}")
        return value

    cell_time = line_time

    def line_timeit(self, call: Call) -> object:
        options, code = {}, call.arguments
        while option := re.match(r"-(?:([nr]) *(\d+)|([oq]))(?: +|$)", code):
            options[option[1] or option[3]] = int(option[2] or 0)
            code = code[option.end() :]
        statement, setup = (call.body, code) if call.body else (code, "")
        timer = import_stdlib("timeit").Timer(statement, setup or "pass", globals=call.scope)
        loops = options.get("n") or timer.autorange()[0]
        times = [total / loops for total in timer.repeat(options.get("r") or 7, loops)]
        statistics = import_stdlib("statistics")
        mean, deviation = statistics.fmean(times), statistics.pstdev(times)
        if "q" not in options:
            runs = f"mean ± std. dev. of {len(times)} runs, {loops:,} loops each"
            print(f"{_duration(mean)} ± {_duration(deviation)} per loop ({runs})")
        result = SimpleNamespace(average=mean, stdev=deviation, best=min(times), timings=times)
        return result if "o" in options else None

    cell_timeit = line_timeit

    def line_prun(self, call: Call) -> None:
        profile = import_stdlib("cProfile").Profile()
        profile.runcall(self._evaluate, call)
        import_stdlib("pstats").Stats(profile).strip_dirs().sort_stats("tottime").print_stats(20)

    cell_prun = line_prun

    def cell_capture(self, call: Call) -> None:
        options, names = call.options("", "no-stdout", "no-stderr", "no-display")
        output = SimpleNamespace(stdout="", stderr="")
        output.show = lambda: print(output.stdout, output.stderr, sep="", end="")
        call.scope.update(dict.fromkeys(names, output))
        with ExitStack() as stack:
            for fd, stream in (1, "stdout"), (2, "stderr"):
                if f"--no-{stream}" not in options:
                    stack.enter_context(_captured(fd, output, stream))
            if "--no-display" not in options:
                stack.callback(setattr, notes, "cell_pid", notes.cell_pid)
                notes.cell_pid = None
            self._cells.evaluate(self._parse(call, call.body), call.file)
            show_figures()

    # Variables and modules

    def _names(self) -> list[str]:
        return sorted(name for name in self._cells.variables if not name.startswith("_"))

    def line_who(self, call: Call) -> None:
        print(*self._names())

    def line_whos(self, call: Call) -> None:
        for name in self._names():
            value = self._cells.variables[name]
            summary = value.__name__ if isinstance(value, ModuleType) else _summary(value)
            print(name, type(value).__name__, summary, sep="\t")

    def line_reset(self, call: Call) -> None:
        if call.options("fs")[1]:
            raise UsageError("%reset takes only -f here, and deletes every variable.")
        for name in self._names():
            del self._cells.variables[name]

    def line_pinfo(self, call: Call) -> None:
        pydoc = import_stdlib("pydoc")
        print(pydoc.render_doc(eval(call.arguments, call.scope), "%s", renderer=pydoc.plaintext))

    def line_pinfo2(self, call: Call) -> None:
        try:
            print(import_stdlib("inspect").getsource(eval(call.arguments, call.scope)), end="")
        except (OSError, TypeError):  # it has no source
            self.line_pinfo(call)

    def line_matplotlib(self, call: Call) -> None:
        if matplotlib := sys.modules.get("matplotlib"):  # it may have been given another backend
            matplotlib.use(f"module://{BACKEND}")

    def line_load_ext(self, call: Call) -> None:
        if (names := call.options("")[1]) != ["autoreload"]:
            raise UsageError(f"The only extension here is autoreload, not {' '.join(names)}.")

    line_reload_ext = line_load_ext

    def line_autoreload(self, call: Call) -> None:
        modules, (_, mode) = self._cells.workspace_modules, call.options("pl")
        modules.reload = None if mode in (["0"], ["off"]) else reload


@contextmanager
def _captured(fd: int, output: object, attribute: str) -> Iterator[None]:
    """Collect what this process and its children write to a descriptor, in an attribute."""
    with tempfile.TemporaryFile() as file:
        original = os.dup(fd)
        try:
            os.dup2(file.fileno(), fd)
            yield
        finally:
            os.dup2(original, fd)
            os.close(original)
            file.seek(0)
            setattr(output, attribute, file.read().decode(errors="replace"))


def _summary(value: object) -> str:
    shape = getattr(value, "shape", None)
    return f"shape {shape}" if isinstance(shape, tuple) else import_stdlib("reprlib").repr(value)


def _duration(seconds: float) -> str:
    for unit, size in ("s", 1), ("ms", 1e-3), ("µs", 1e-6):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds * 1e9:.4g} ns"
