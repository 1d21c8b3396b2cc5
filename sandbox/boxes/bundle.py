"""Sending Python to a place that has only `python3`.

In-box code is any module with `in_box` in its dotted name, and the supervisor. It keeps its name in
the box, and the in-box modules that it imports go with it. The packages above it are empty there.
Compiling in the box would add a third to its start, so a module goes as bytecode, and as source
only to a Python of another version. The exception is a package named `on_demand`, for code that few
boxes run: it goes whole and as source, so that it adds nothing to the gateway's start. What it
imports from outside itself must be sent for another reason.
"""

import ast
import importlib.util
import inspect
import marshal
import pkgutil
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import anyio

from sandbox.boxes import supervisor
from sandbox.boxes.supervisor.main import main as supervisor_main
from sandbox.in_box import SYSTEM_PATH

# Reads a bundle from a descriptor, serves imports from it, and calls the function that it names.
# Modules that are put in `Bundle.modules` later can be imported too.
_LOADER = """\
import marshal,os,sys,_frozen_importlib as machinery,_frozen_importlib_external as external
def take(size,data=b""):
 while len(data)<size: data+=os.read(%d,size-len(data)) or sys.exit(1)
 return data
entry,function,detach,compiled,modules,sources=marshal.loads(take(int(take(9))))
class Bundle:
 magic=external.MAGIC_NUMBER
 modules=modules if magic==compiled else marshal.loads(sources)
 def find_spec(name,*_):
  if name in Bundle.modules:
   return machinery.ModuleSpec(name,Bundle,is_package=Bundle.modules[name][0])
 def create_module(spec): pass
 def exec_module(module):
  name=module.__name__;code=Bundle.modules[name][1]
  exec(marshal.loads(code) if type(code) is bytes else compile(code,name,"exec",0,1,2),vars(module))
  del Bundle.modules[name]
del modules,sources
names=list(Bundle.modules)
sys.meta_path.insert(0,Bundle)
main=getattr(__import__(entry,fromlist=[function]),function)
if detach:
 sys.meta_path.remove(Bundle)
 names=[sys.modules.pop(name,None) for name in names]
main()
"""

# A module that this Python can't compile is left out, and goes as source.
_COMPILER = """\
import importlib.util, marshal, sys
code = {}
for name, source in marshal.load(sys.stdin.buffer).items():
    try: code[name] = marshal.dumps(compile(source, name, "exec", optimize=2))
    except SyntaxError: pass
marshal.dump((importlib.util.MAGIC_NUMBER, code), sys.stdout.buffer, 4)
"""


def loader(descriptor: int) -> str:
    """The program for `python3 -c` that runs the bundle which comes first on a descriptor."""
    return _LOADER % descriptor


#: Runs the bundle that comes first on its stdin. One more word names it in `ps`.
LOADER_ARGV = ("python3", "-I", "-S", "-X", "utf8", "-c", loader(0))
#: What a provider runs in the place, with the stream on its stdin and stdout.
SUPERVISOR_ARGV = (*LOADER_ARGV, "towline-supervisor")


class Module(NamedTuple):
    """One module, ready to be sent."""

    is_package: bool
    source: str
    #: The modules of ours that it needs, its package among them.
    imports: frozenset[str]
    #: Its bytecode, under the magic number of the Python that it is for.
    bytecode: dict[bytes, bytes]

    def for_python(self, magic: bytes) -> tuple[bool, bytes | str]:
        """What the loader takes, on a Python with this magic number."""
        return self.is_package, self.bytecode.get(magic, self.source)


_modules: dict[str, Module] = {}


def python_command(script: ModuleType, *arguments: str, python: str = "python3") -> list[str]:
    """The command that runs a one-file script as `__main__`, with no use of its stdin."""
    return [python, "-I", "-S", "-c", inspect.getsource(script), *arguments]


@cache
def bundle(
    main: Callable[[], object], *, detach: bool = False, also: tuple[str, ...] = ()
) -> bytes:
    """Pack a stand-alone program for `loader`. The first call blocks: make it in a thread.

    Args:
        main: The in-box function to run.
        detach: Once `main`'s module is imported, take the loader out of `sys.meta_path` and the
            program out of `sys.modules`. For a process that goes on to run the user's code.
        also: More modules to send, beside those that `main`'s imports.
    """
    modules = {name: _modules[name] for name in with_all_imports([main.__module__, *also])}
    magic = next(iter(modules[main.__module__].bytecode), b"")
    compiled = {name: module.for_python(magic) for name, module in modules.items()}
    sources = {name: module.for_python(b"") for name, module in modules.items()}
    fallback = marshal.dumps(sources, 4)
    payload = marshal.dumps((main.__module__, main.__name__, detach, magic, compiled, fallback), 4)
    return b"%9d%s" % (len(payload), payload)


def compile_ahead() -> None:
    """Compile the supervisor, and all in-box code imported so far, so that no call waits for that.

    This blocks: call it in a thread.
    """
    own = pkgutil.iter_modules(supervisor.__path__, f"{supervisor.__name__}.")
    _compile([*(found.name for found in own), *filter(_can_be_sent, list(sys.modules))])
    bundle(supervisor_main)


def imported_ahead() -> list[str]:
    """The in-box modules imported so far that set `IMPORT_AHEAD`, as most sessions call them."""
    loaded = filter(is_in_box, list(sys.modules))
    return [name for name in loaded if getattr(sys.modules[name], "IMPORT_AHEAD", False)]


def is_in_box(name: str) -> bool:
    """Whether a module is one that may be sent to a box."""
    shared = f"{name}.".startswith((f"{supervisor.__name__}.", "schemas.errors."))
    return shared or "in_box" in name.split(".")


async def compile_in_thread(name: str) -> None:
    """Compile a module that was imported too late for `compile_ahead`."""
    if name not in _modules:
        await anyio.to_thread.run_sync(with_imports, name)


@cache
def with_imports(name: str) -> dict[str, Module]:
    """An in-box module and all that it needs. This blocks, unless it has been compiled."""
    if not is_in_box(name):
        raise TypeError(f"{name} can't be sent to a box: move the code to an `in_box` package")
    _compile([name])
    found, pending = {}, [name]
    for needed in pending:
        if needed not in found:
            found[needed] = _modules[needed]
            pending += found[needed].imports
    return found


def with_all_imports(names: Iterable[str]) -> frozenset[str]:
    """The names of some in-box modules and of all that they need. This blocks."""
    return frozenset(needed for name in names for needed in with_imports(name))


def _compile(names: Iterable[str]) -> None:
    """Add modules and what they import to `_modules`, with one run of the compiler."""
    new, pending = {}, list(names)
    for name in pending:
        if name not in _modules and name not in new:
            new[name] = _read(name)
            pending += new[name].imports
    if new:
        sources = {name: module.source for name, module in new.items() if not _on_demand(name)}
        magic, code = compile_for_boxes(sources)
        for name in code:
            new[name].bytecode[magic] = code[name]
        _modules.update(new)


def _read(name: str) -> Module:
    parent = name.rpartition(".")[0]
    imports = {parent} if parent else set()
    if not is_in_box(name):
        return Module(True, "", frozenset(imports), {})
    spec: Any = importlib.util.find_spec(name)
    source = spec.loader.get_source(name) or ""
    if _on_demand(name):
        members = pkgutil.iter_modules(spec.submodule_search_locations or [], f"{name}.")
        imports.update(member.name for member in members)
    else:
        imports.update(filter(_can_be_sent, _imported(ast.parse(source, name), spec.parent)))
    return Module(spec.parent == name, source, frozenset(imports), {})


def _on_demand(name: str) -> bool:
    return "on_demand" in name.split(".")


def _imported(node: ast.AST, package: str) -> Iterator[str]:
    """The dotted names that a piece of code may import when it runs in a box."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
    elif not isinstance(node, ast.expr):
        skipped = isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"
        for child in getattr(node, "orelse", ()) if skipped else ast.iter_child_nodes(node):
            yield from _imported(child, package)


def _can_be_sent(name: str) -> bool:
    """Whether a name is that of an in-box module, and not of a mere attribute, or a mistake."""
    try:
        # Asked first, because finding a member imports its parent, which may be a program.
        parent = is_in_box(name) and importlib.util.find_spec(name.rpartition(".")[0] or name)
        is_package = parent and (parent.submodule_search_locations or parent.name == name)
        return bool(is_package and importlib.util.find_spec(name))
    except (ImportError, ValueError):
        return False


def compile_for_boxes(sources: dict[str, str]) -> tuple[bytes, dict[str, bytes]]:
    """Return a magic number, and each source as marshalled code for that Python. This blocks.

    It is the system's Python if there is one, as that is what bubblewrap's boxes run.
    """
    if sys.platform == "linux" and (system := shutil.which("python3", path=SYSTEM_PATH)):
        with suppress(subprocess.CalledProcessError, OSError):  # too old, say
            return _compile_with(system, sources)
    return _compile_with(sys.executable, sources)


def _compile_with(python: str, sources: dict[str, str]) -> tuple[bytes, dict[str, bytes]]:
    command = [python, "-I", "-S", "-c", _COMPILER]
    done = subprocess.run(command, input=marshal.dumps(sources, 4), capture_output=True, check=True)
    magic, code = marshal.loads(done.stdout)
    return magic, code
